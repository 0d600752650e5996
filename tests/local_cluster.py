"""A real Dask cluster, all of it on 127.0.0.1: on a wildcard address or inproc://, Dask looks up a public one."""


def local_cluster(workers, folder):
    """Its workers are processes, with a cache of their own."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address=None,
        local_directory=str(folder / "dask"),
        env={"AUTOTUNE_CACHE_DIR": str(folder / "cache of the nodes")},
    )
