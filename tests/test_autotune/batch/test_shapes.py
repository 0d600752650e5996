import re

import pytest

from autotune.base.errors import BadInput
from autotune.batch import Column, Op
from autotune.batch.shapes import ShapeFile, read_file, read_shapes
from autotune.cli import main
from autotune.store.tuned_files.csv_reader import MOST_ROWS
from tests.test_autotune.batch import ops
from tests.test_autotune.batch.running import OPS


class Mm(Op):
    columns = (
        Column("M", aliases=("tokens",)),
        "N",
        Column("dtype", default="float16", choices=("float16", "bfloat16")),
    )


EXPECTED = [(1, 2048, "float16"), (64, 8, "bfloat16")]
CLEAN = "M,N,dtype\n1,2048,float16\n64,8,bfloat16\n"


@pytest.fixture
def read(folder):
    def read(content):
        (folder / "s.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_shapes(folder / "s.csv", Mm())

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        *(CLEAN.replace(",", separator) for separator in (", ", " , ", "\t", ";", "|", "   ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", " \n", "\n\n", ",\n", "\n,,\n")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        f"Größen, für Q3\n\n{CLEAN}".encode("cp1252"),
        f"sep=;\n{CLEAN.replace(',', ';')}",
        f"# {CLEAN}",
        f"# 5,6,7\n{CLEAN}",
        CLEAN + "1,2048,float16\n",
        "DType,n,Tokens\nFP16,2048,1\ntorch.bfloat16,8,64\n",
        '# from, "the log\nM,N,dtype # sizes\n1,2048 # decode, twice\n  # 5,5\n64,8,bf16  # prefill\n',
        '"M","N","dtype"\n"1.0","2,048",""\n"６４","8","bf16"\n',  # noqa: RUF001
        "M;N;dtype\n1,0;2\u00a0048;\n64;8;bf16\n",
        "M,N,dtype\n1e0,2.048000000000000000e+03\n6.4E+01,8,bf16\n",
        "M,N\n1,2048\ndtype,N,M\nbf16,8,64\n",
        "| M | N | dtype |\n|---|---|---|\n| 1 | 2048 | half |\n| 64 | 8 | bf16 |\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content, logged):
    assert read(content) == EXPECTED
    assert not logged()


def test_a_hash_in_a_column_of_the_users_own_hides_nothing_to_its_right(read):
    assert read("layer #,M,N,name,dtype,note\n7,1,2,head #4,bf16,a # b, c\n") == [(1, 2, "bfloat16")]


def test_a_header_and_nothing_else_is_no_shapes(read):
    assert read("M,N") == []


def test_unknown_columns_are_named_in_one_warning_with_the_defaults_taken(read, logged):
    assert read('#,M,bias,N,note\n1,4,False,8,"two\nlines"\n') == [(4, 8, "float16")]
    [warning] = logged()
    assert "bias, note" in warning and "dtype=float16" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "title\n\nM,N,dtype\n1,2,torch.int8",
            r"s.csv, line 4, column dtype: 'torch.int8' is not supported; use float16",
        ),
        ("m,n\n1,2\n\n3,x", "line 4, column n: 'x' is not a whole number"),
        ("M,N\n1,2.5", "line 2, column N: '2.5' is not a whole"),
        ("M,N\n1,1.23E+04", "may have been rounded"),
        ("M,N\n#REF!,2", "line 2, column M: '#REF!'"),
        ("M,N\n1,2²", "not a whole"),
        ("M,N\nTotal,2", "column M: 'Total'"),
        ("M,N\n0,2", "column M: 0 is less than 1"),
        ("M,N\n1,-2", "less than 1"),
        (f"M,N\n1,{2**63}", "too large"),
        ("M,N\n1", "column N: the cell is empty"),
        ("M,N\n1,1.000", "ambiguous"),
        ("M;N\n1;1,024", "ambiguous"),
        ("M,N\n1,8,192", "line 2, column 3: the row has 3 cells"),
        ("M,N,tokens\n1,2,3", r"1 \(M\) and 3 \(tokens\) would both be M"),
        ('M,N,note\n1,2,"open\n3,4,', "line 2: a quotation mark is never closed"),
        ("1,2\nM,N\n3,4", "line 1: a row above the header"),
        ("1,2\nM,N,dtype\n3,4", "line 1: a row above the header"),
        ("M;N\n1;2\nM,N\n3,4", "line 2: a row above the header"),
        ('M,N,note\n1,2,"a\n3,4,"b\n', "line 2: a quotation mark is never closed"),
        ("M,N,note\n4,096,8", "column N: '096' looks like the end of a number"),
        ("1,2\n3,4", "no header; put a line with M, N"),
        ("M,K\n1,2", "line 1: the header has no column N"),
        ("\n", "is empty"),
        (b"PK\x03\x04", "workbook"),
        ("M,N\n1,\0", "line 2: a NUL byte"),
        ('{"1": {}}', "not a tuned file"),
    ],
)
def test_what_is_not_a_shape_is_an_error_that_names_the_cause(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


def test_more_than_a_million_rows_are_refused(read):
    with pytest.raises(BadInput, match="more than 1,000,000 rows"):
        read("M,N\n" + "x,x\n" * (MOST_ROWS + 1))
    with pytest.raises(BadInput, match="line 2"):  # Exactly the limit gets as far as its cells.
        read("M,N\n" + "x,x\n" * MOST_ROWS)


def test_a_file_of_over_a_gibibyte_is_refused_unread(folder):
    with open(folder / "s.csv", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(BadInput, match="larger than 1 GiB"):
        read_shapes(folder / "s.csv", Mm())


def test_a_dry_run_prints_the_shapes_and_writes_nothing(folder, capsys):
    (folder / "s.csv").write_text("k;n;m;dtype\n3;2;1;torch.bfloat16\n")
    assert main(["run", "gemm", "-i", "s.csv", "-o", "tuned.csv", "--dry-run"]) == 0
    assert capsys.readouterr().out == "M,N,K,dtype,layout\n1,2,3,bfloat16,nn\n"
    assert not (folder / "tuned.csv").exists()


@pytest.mark.parametrize(
    ("content", "settings", "shapes", "defaults"),
    [
        ("M,N\n1,2", {}, [(1, 2, "float16")], ["dtype=float16"]),
        ("M,N,dtype\n1,2,\n3,4,bf16", {}, [(1, 2, "float16"), (3, 4, "bfloat16")], ["dtype=float16 in 1 of 2 rows"]),
        ("M,N\n1,2", {"DType": "bf16"}, [(1, 2, "bfloat16")], []),
        ("M,N,dtype\n1,2,\n3,4,bfloat16", {"dtype": "bf16"}, [(1, 2, "bfloat16"), (3, 4, "bfloat16")], []),
        ("N\n2", {"tokens": "4,096"}, [(4096, 2, "float16")], ["dtype=float16"]),
        ("M,N", {}, [], []),
    ],
)
def test_set_gives_what_the_file_lacks_and_other_defaults_are_listed(folder, content, settings, shapes, defaults):
    (folder / "s.csv").write_text(content)
    assert read_file(folder / "s.csv", Mm(), settings.items()) == ShapeFile(shapes, defaults)


def test_a_dry_run_shows_batches_and_set_columns_and_names_the_defaults(folder, capsys):
    (folder / "s.csv").write_text("B,M,N,K\n16, 1, 2, 3\n")
    assert main(["run", "gemm", "-i", "s.csv", "--set", "layout=nt", "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "M,N,K,dtype,layout,B\n1,2,3,float16,nt,16\n"
    assert "taking dtype=float16. To choose, pass --set" in printed.err


def test_gemm_points_to_scaled_gemm_for_quantized_weights(folder, logged):
    (folder / "s.csv").write_text("M,N,K,q_dtype_w\n1, 2, 3,torch.int8\n")
    assert main(["run", "gemm", "-i", "s.csv", "--dry-run"]) == 0
    [warning] = logged()
    assert "scaled_gemm" in warning


def test_a_subclass_of_gemm_may_have_a_b_of_its_own(folder, capsys):
    (folder / "s.csv").write_text("B,M,N,K\n2,1,2,3\n")
    body = "from autotune_kernels.gemm import Gemm\nclass Mine(Gemm):\n columns = ('B', *Gemm.columns)"
    (folder / "own_batch.py").write_text(body)
    assert main(["run", "own_batch.py:Mine", "-i", "s.csv", "--dry-run"]) == 0
    assert capsys.readouterr().out == "B,M,N,K,dtype,layout\n2,1,2,3,float16,nn\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gemm -i s.csv -o t.csv --set layuot=nt", "gemm has no column 'layuot'. Did you mean 'layout'?"),
        ("gemm -i s.csv -o t.csv --set q_dtype_w=int8", "scaled_gemm"),
        ("gemm -i s.csv -o t.csv --set dtype=int8", "--set dtype=int8: 'int8' is not supported; use float16"),
        ("gemm -i s.csv -o t.csv --set B=0", "--set B=0: 0 is less than 1"),
        ("gemm -i s.csv -o t.csv --set B=2 --set b=3", "B is already set to 2"),
        ("gemm -i s.csv -o t.csv --set K=4", "line 2, column K: the file has 3, and --set has 4"),
        ("gem -i s.csv -o t.csv", "Did you mean 'gemm'?"),
        ("cpu_gemm -i absent.csv -o t.csv", "cannot read absent.csv"),
        ("cpu_gemm -i s.csv", "-o"),
        ("cpu_gemm -i s.csv -o t.txt", "must end in .csv"),
        ("cpu_gemm -i s.csv -o s.csv", "will not write over s.csv"),
        ("cpu_gemm -i s.csv -o t.csv --profile-file s.csv", "cannot be read as a profile"),
        ("cpu_gemm -i s.csv -o t.csv --profile-file t.csv", "the same file"),
        ("cpu_gemm -i s.csv -o t.csv --gpus 0", "runs on the CPU"),
        ("gemm -i s.csv -o t.csv --gpus 99", "names GPU 99"),
        ("cpu_gemm -i s.csv -o t.csv --scheduler=", "takes an address"),
        ("absent:Op -i s.csv -o t.csv", "cannot import absent"),
        ("broken.py:Op -i s.csv -o t.csv", "broken.py, line 1"),
        ("exits.py:Op -i s.csv -o t.csv", "SystemExit"),
        (f"{OPS}:Duble -i s.csv -o t.csv", "Did you mean 'Double'?"),
    ],
)
def test_bad_usage_exits_with_2_before_any_work(folder, capsys, arguments, message):
    (folder / "s.csv").write_text("M,N,K\n1,2,3\n")
    (folder / "broken.py").write_text("1 / 0")
    (folder / "exits.py").write_text("raise SystemExit")
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert (folder / "s.csv").read_text() == "M,N,K\n1,2,3\n" and not list(folder.glob("t.*"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("kernels = ()", "needs columns, kernels and run"),
        ("columns = [5]", "a column has a name"),
        ("columns = [Column('M', aliases='rows')]", r"aliases are a tuple.*mine.py, line 3"),
        ("columns = [Column('M', choices=[torch.half])]", "strings or numbers"),
        ("columns = [Column('M', default=0)]", "the default of M"),
        ("columns = ['M', Column('N', aliases=['m'])]", "would be both M and N"),
        ("def __init__(self): 1 / 0", "cannot make a Mine: ZeroDivisionError"),
        ("def validate(self, shape): shape.Q", "s.csv, line 2: Mine.validate raised AttributeError"),
    ],
)
def test_a_mistake_in_an_op_is_named(folder, capsys, body, message):
    (folder / "s.csv").write_text("M,N\n1,2\n")
    (folder / "mine.py").write_text(f"from {ops.__name__} import Column, Double, torch\nclass Mine(Double):\n {body}")
    assert main(["run", "mine.py:Mine", "-i", "s.csv", "--dry-run"]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    "option",
    ["--set=dtype", "--set=dtype=", "--iters=0", "--warmup=-1", "--timeout=nan", "--load-factor=0", "--gpus=a"],
)
def test_an_option_out_of_range_is_bad_usage(option):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "cpu_gemm", "-i", "s.csv", "-o", "t.csv", option])
