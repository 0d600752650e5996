import subprocess

import pytest

from autotune.source.rewrite import Header


def rewritten(text, **config):
    return Header("a.h", text.encode(), [(name, [value]) for name, value in config.items()]).content(config).decode()


# The value of X is between « and ».
MARKED = [
    "#define X «4»",
    "  #  define\tX\t\t«(4 * 8)»  // 4 rows\r\n",
    "#define X «4» /* a comment\nof two lines */\n",
    "/* a */ # /* b */ define /* c */ X /* d */ «4»\n",
    "#define X \\\n    «4»\n#define Y 4\n",
    "#define X \\ \r\n «4 + \\\r\n 4»\r\n",
    "#def\\\nine X «1\\\n6»\n",
    "#define Y 1\r#define X «4»\r#define Z 1\r",
    "\ufeff#define X «4»\n",
    '#define X «"a // b"» // c\n',
    "#define X «1'024» // it's\n",
    "#define XX 1\n#define X_ 1\n#define Y X\n#ifndef X\n#define X «4»\n#endif\n#undef X\n",
    "// #define X 1\n/*\n#define X 2\n*/\n#define X «4»\n",
    "// continued \\\n#define X 1\n#define X «4»\n",
    "#define OTHER \\\n  const int X = 1;\n#define X «4»\n",
    '#error don\'t\nconst char *s = "/*";\n#define X «4»\n// */\n',
    "const char quote = '\"'; const int X = «4»; const char other = '\"';",
    'const char *s = R"cu(\n#define X 1\n)";\n)cu";\n#define X «4»\n',
    "#if 0\n#ifdef A\n#define X 1\n#else\n#define X 2\n#endif\n#else\n#define X «4»\n#endif\n",
    "#if A\n#elif 0\n#define X 1\n#endif\n#if 0 || B\n#define X «4»\n#endif\n",
    "static constexpr int X = «4», Y = 8;",
    "static constexpr int W = f(1, 2), X=«4»;",
    "constexpr int W{1}, X{ «4» };",
    "constexpr int X{«»};",
    "const int X(«4»);",
    "constexpr dim3 X(«16, 16»);",
    "int const X = «4u» /* rows */ ;",
    "inline constexpr std::size_t\n    X =  // rows\n        «4»;",
    "constexpr std::array<int, 2> X = «{4, 8}»;",
    "const int X[2] = «{4, 8}», Y = 1;",
    "constexpr int X = «max_v<A, B, C<1, 2>>», Y = 8;",
    "constexpr bool X = «a < b», Y = c > d;",
    "constexpr int X = «1 << 4», Y = 64 >> 1;",
    'const char *const X = «"a;b"»;',
    "[[maybe_unused]] alignas(16) static const int X __attribute__((unused)) = «4»;",
    "constexpr decltype(Y) X = «4»;",
    "struct A { public: static const int X; }; const int A::X = «4»;",
    "template <class T> constexpr int X = «4»;",
    "template <int M, const int X = 1> void f(); void g(const int X = 2); namespace n { const int X = «4»; }",
    "void f() { for (const int X = 1;;) {} int X = 2; const int Y = X == 3; run([] { constexpr int X = «4»; }); }",
    "extern const int X; constexpr int X(int); const int X = «4»;",
    '#ifdef A\nextern "C" {\n#endif\n#if B\nconstexpr\n#else\nconst\n#endif\nint X = «4»;\n',
]


@pytest.mark.parametrize("marked", MARKED)
def test_only_the_value_changes(marked):
    before, _, rest = marked.partition("«")
    value, _, after = rest.partition("»")
    assert rewritten(before + value + after, X=77) == f"{before}77{after}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("#define X (4 /* rows */ * 8)\n", "#define X 77 /* rows */\n"),
        ("const int X = 4 // rows\r\n  * 8;", "const int X = 77 // rows\r\n;"),
        ("#define X-1\n", "#define X 77\n"),
    ],
)
def test_the_new_value_neither_swallows_a_comment_nor_joins_the_name(before, after):
    assert rewritten(before, X=77) == after


def test_the_compiler_reads_the_new_values():
    source = """
        #define A (1 /* one */ + \\
                   1)
        #define B-1
        template <int M, int N> constexpr int larger = M > N ? M : N;
        struct Tiles { static constexpr int C = larger<1, 2>, D{4}, E = 1 // one
            + 2; };
        constexpr bool F(0);
        static_assert(A == 11 && B == 12 && Tiles::C == 13 && Tiles::D == 14 && Tiles::E == 15 && F, "");
    """
    text = rewritten(source, F=True, A=11, B=12, C="larger<13, 2>", D=14, E=15)
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", "-x", "c++", "-"], input=text, text=True, check=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_encodings_and_their_marks_stay(encoding, mark):
    text = mark + "#define X %d // größe 🧮\r\n"
    assert Header("a.h", (text % 4).encode(encoding), [("X", [])]).content({"X": 16}) == (text % 16).encode(encoding)


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "größe… €"), ("gbk", "分块"), ("shift_jis", "行数")])
def test_older_encodings_stay(encoding, word):
    text = f"// {word} #define X 1\n#define X %d // {word}\n"
    assert Header("a.h", (text % 4).encode(encoding), [("X", [])]).content({"X": 16}) == (text % 16).encode(encoding)


BRANCHES = "#ifdef A\n#define X 1\n#elif B\nconst int X = 2;\n#else\n#define X 3\n#endif\n"


def test_a_line_picks_one_of_several_definitions():
    assert rewritten(BRANCHES, **{"X@6": 8, "X@4": 9}) == BRANCHES.replace("2", "9").replace("3", "8")


@pytest.mark.parametrize(
    ("text", "config", "error"),
    [
        (BRANCHES, {"X": 1}, "3 times, at lines 2, 4, 6; pick one, as in X@2="),
        (BRANCHES, {"X@3": 1}, "not define X at line 3, but at: 2, 4, 6"),
        ("#define TILE_M 1", {"TILEM": 1}, "gives TILEM a value.*Did you mean 'TILE_M'"),
        ("// #define X 1\nint X = 1;", {"X": 1}, "gives X a value, outside comments"),
        ("", {"X": 1}, "gives X a value"),
        ("#define X(n) n", {"X": 1}, "line 1 of a.h, is a function-like macro"),
        ("#define X // on", {"X": 1}, "no value to replace"),
        ("const int X =\n#if A\n1;\n#else\n2;\n#endif\n", {"X": 1}, "directive inside its value"),
        ("#define X 1", {"X": 1, "X@1": 2}, "X and X@1 are the same value"),
        ("#define X 1", {"X@": 1}, "write NAME or NAME@LINE"),
        ("\x7fELF\0\0\0\0", {"X": 1}, "not a text file"),
        *(("#define X 1", {"X": value}, "a value is one line") for value in ["", "1\n2", "1 /*", "1 \\", '"a']),
    ],
)
def test_what_cannot_be_rewritten_is_refused_with_the_reason(text, config, error):
    with pytest.raises(ValueError, match=error):
        rewritten(text, **config)


def test_the_diff_applies(tmp_path):
    original = b"// \x0c page\r\n#define X 1\r\n#define Y 2"
    (tmp_path / "a.h").write_bytes(original)
    header, config = Header("a.h", original, [("X", []), ("Y", [])]), {"X": 3, "Y": 4}
    subprocess.run(["git", "apply", "-p0"], input=header.diff(config).encode(), cwd=tmp_path, check=True)
    assert (tmp_path / "a.h").read_bytes() == header.content(config)
