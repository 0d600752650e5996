"""`--max-configs`: chooses each kernel's configs, and prints what each number of them would lose."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from autotune.base import log
from autotune.base.text import count
from autotune.core.entry import Entry
from autotune.prediction.subset import best_subsets
from autotune.store.tuned_files.export import Kept


def choose(entries: Iterable[Entry], most: int, weights: Mapping[str, float] | None = None) -> Kept:
    """The configs to keep, given entries that have winners. `weights` is how much a signature counts, by key id."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.key.kernel, entry.key.build].append(entry)
    kept = {}
    for (kernel, build), group in sorted(groups.items(), key=lambda item: item[0]):
        print(f"{kernel} on {group[0].key.device}, {count(len(group), 'signature')}:")
        print("  configs  mean loss  worst loss  unserved")
        for subset in best_subsets(group, most, weights):
            print(f"  {len(subset.ids):7}  {subset.mean_loss:9.1%}  {subset.worst_loss:10.1%}  {subset.unserved:8}")
        kept[kernel, build] = subset.ids
        if subset.unserved:
            log.warn(
                f"{kernel}: no row is written for {count(subset.unserved, 'signature')}, where none of the kept "
                "configs is known to work. Raise --max-configs, or tune with a larger budget."
            )
    return kept
