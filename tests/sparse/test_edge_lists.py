"""Edge lists as tools export them: each is read rightly, or refused with the cause."""

import re
import time

import pytest

import opsmith as ops
from opsmith.sparse._described import described

PLAIN = {(0, 2): 1, (2, 1): 1, (4, 0): 1}
WEIGHTED = {(0, 2): 0.25, (2, 1): 3, (4, 0): 1.5}
BOTH_WAYS = PLAIN | {(column, row): 1 for row, column in PLAIN}


def rows(template, header="", weights=("0.25", "3", "1.5")):
    """The three edges, with `i` for the line, `u` and `v` for the ends, and `w` for the weight."""
    edges = enumerate(zip(PLAIN, weights, strict=True))
    lines = (template.format(i=i, u=u, v=v, w=w, t=1700000000 + i) for i, ((u, v), w) in edges)
    return "".join(f"{line}\n" for line in (header, *lines) if line)


def entries_of(A):
    return {(r, c): w for r, row in enumerate(A.to_dense().tolist()) for c, w in enumerate(row) if w}


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "edges.txt").write_text(text)
        return ops.sparse.load(tmp_path / "edges.txt", **options)

    return load


READ = {
    "by order": (rows("{u} {v} {w}"), WEIGHTED),
    "aligned with tabs and spaces": ("0\t\t2\n 2  1\n4\t0 \n", PLAIN),
    "numpy.savetxt": (rows("{u}.000000e+00 {v}.000000e+00", "# u v"), PLAIN),
    "comments everywhere": ("// a\n0,2,0.25 # b, c\n  % d\n2,1,3// e\n4,0,1.5 % f\n#g", WEIGHTED),
    "prose in a comment": (rows("{u} {v} {w}", "# weighted edge list\n# from here to there"), WEIGHTED),
    "title": (rows("{u} {v}", "Edge list"), PLAIN),
    "title with numbers": (rows("{u},{v}", "Nodes: 5 Edges: 3\nfrom,to"), PLAIN),
    "title as wide as the rows": (rows("{u} {v} {w}", "Road graph 2024"), WEIGHTED),
    "padded title": (rows("{u},{v},{w}", "Roads,,\n,,\nfrom,to,cost"), WEIGHTED),
    "pandas": (rows("{i}\t{v}\t{w}\t{u}", "\ttarget\tweight\tsource"), WEIGHTED),
    "pandas twice": (rows("{i},{i},{u},{v}", ",Unnamed: 0,a,b"), PLAIN),
    "pandas array": (rows("{i},{u},{v},{w}", ",0,1,2"), WEIGHTED),
    "R": (rows('"{i}" {u} {v}', '"a" "b"'), PLAIN),
    "Gephi": (
        rows("{u},{v},Directed,{i},,,{w}", "Source,Target,Type,Id,Label,timeset,Weight"),
        WEIGHTED,
    ),
    "Gephi undirected": (
        "Source,Target,Type\n0,2,Undirected\n2,1,Directed\n4,0,Directed\n",
        PLAIN | {(2, 0): 1},
    ),
    "Neo4j": (rows("{v},{u},KNOWS", ":END_ID,:START_ID,:TYPE"), PLAIN),
    "SNAP": (rows("{u}\t{v}", "# Directed graph: a.txt\n# Nodes: 5 Edges: 3\n# FromNodeId\tToNodeId"), PLAIN),
    "SNAP undirected": (rows("{u}\t{v}", "# Undirected graph: a.txt\n# FromNodeId\tToNodeId"), BOTH_WAYS),
    "SNAP undirected, both ways": (rows("{u} {v}\n{v} {u}", "# Undirected graph"), BOTH_WAYS),
    "KONECT": (rows("{u} {v} {w} {t}", "% asym posweighted\n% 3 4 4"), WEIGHTED),
    "KONECT sym": (rows("{u}\t{v} ", "% sym unweighted"), BOTH_WAYS),
    "commented header above a comment": (rows("{t} {v} {u}", "% time dst src\n% made today"), PLAIN),
    "commented header with a lead": (rows("{w} {u} {v}", "# Columns: weight, source, target"), WEIGHTED),
    "first column named #": (rows("{i},{u},{v}", "#,Source,Target"), PLAIN),
    "names with spaces": (rows("{u} {v} {t}", "Source Node Target Node Time Stamp"), PLAIN),
    "numbered names": (rows("{i},{u},{v},{w}", "id,protein1,protein2,combined_score"), WEIGHTED),
    "twin names": (rows("{v},{u}", "to_station,from_station"), PLAIN),
    "ratings": (rows("{u},{v},{w},{t}", "userId,movieId,rating,timestamp"), WEIGHTED),
    "triplets": (rows("{w},{u},{v}", "v,i,j"), WEIGHTED),
    "names beside ids": (rows("x,{u},y,{v}", "source,source_id,target,target_id"), PLAIN),
    "unit in the name": (rows("{u};{v};{w};7", "From;To;Weight (kg);Other"), WEIGHTED),
    "marks in labels": (rows("{u},{v},#f00,http://a/%20,{w}", "u,v,color,page,weight"), WEIGHTED),
    "quoted labels": ('label,u,v\n"a, ""b"" 1 # c",0,2\n"two\nlines",2,1\n,4,0\n', PLAIN),
    "notes left out": ("u,v,w,notes\n0,2,0.25\n2,1,3,why\n4,0,1.5\n", WEIGHTED),
    "decimal commas among blanks": (rows("{u} {v} {w}", weights=("0,25", "3", "1,5")), WEIGHTED),
    "percent": (rows("{u};{v};{w}", weights=("25 %", "300 %", "150,0 %")), WEIGHTED),
    "grouped digits": (rows("{u}\t{v}\t{w}", weights=("0,25", "3.000", "1,5")), WEIGHTED | {(2, 1): 3000}),
    "grouped by commas": (rows('{u},{v},"{w}"', weights=("0.25", "3,000", "1.5")), WEIGHTED | {(2, 1): 3000}),
    "points among semicolons": (rows("{u};{v};{w}", weights=("0.250", "3.000", "1.500")), WEIGHTED),
    "nested attributes": (rows("{u} {v} {{'more': {{'weight': 9}}, 'weight': {w}}}"), WEIGHTED),
    "JSON attributes": (rows('{u}\t{v}\t{{"on": true, "color": "#f00", "weight": {w}}}'), WEIGHTED),
    "NumPy's scalars": (rows("{u},{v},{{'weight': np.float32({w}), 'n': 1}}"), WEIGHTED),
    "quoted attributes": (rows("{u},{v},\"{{'n': 1, 'weight': {w}}}\""), WEIGHTED),
    "some weights": ("0 2 {'weight': 0.25}\n\n2 1 {}\n4 0\n", PLAIN | {(0, 2): 0.25}),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read(load, name):
    text, entries = READ[name]
    assert entries_of(load(text)) == entries


AMBIGUOUS = {
    "four columns": (rows("{u},{v},{w},{t}"), "4 columns", (0, 1, 2)),
    "MovieLens": (rows("{u}::{v}::{w}::{t}"), "4 columns", (0, 1, 2)),
    "text": (rows("e {u} {v}"), "what its text is", (1, 2)),
    "Unix times": (rows("{u} {v} {t}"), "could be times", (0, 1)),
    "unknown names": (rows("{i},{u},{v}", "batch,x,y"), "which two are the nodes", ("x", "Y")),
    "unknown third name": (rows("{u},{v},{w}", "u,v,layer"), "'layer' may or may not", ("u", "v", "layer")),
    "two weights": (rows("{u},{v},7,{w}", "u,v,cost,length"), "'cost' or 'length'", (0, 1, "length")),
    "times named as ends": (rows("{u},{v},3,4", "a,b,start,end"), "which two", ("a", "b")),
    "one end named": (rows("{v},{u}", "to,node"), "which two", ("node", "to")),
    "two pairs of twins": (rows("{u},{v},8,9", "src_ip,dst_ip,src_port,dst_port"), "which two", (0, 1)),
    "too few names": (rows("{i},{u},{v}", "source,target"), "2 names for 3 columns", (1, 2)),
    "doubtful comment": (rows("{i} {u} {v}", "# id a b"), "may name its columns", ("a", "b")),
    "a node's own count": (rows("{u},{v},7", "from,to,from_count"), "may or may not", (0, 1)),
    "other attribute": (rows("{u} {v} {{'pull': {w}}}"), "'pull' may or may not", (0, 1, "pull")),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_columns_are_asked_for(load, name):
    text, cause, columns = AMBIGUOUS[name]
    with pytest.raises(ValueError, match=f"{re.escape(cause)}.*`columns="):
        load(text)
    assert entries_of(load(text, columns=columns)) == (WEIGHTED if len(columns) == 3 else PLAIN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 1 0\n0 0 1\n1 0 0\n", "a dense matrix"),
        (",0,1,2,3\n0,0,1,0,0\n1,0,0,1,0\n", "A dense matrix"),
        ("0 2 4 1\n2 1 0 3\n", "edge index"),
        (rows("{u} {v}", "5 3"), "could be its sizes"),
        ("0,1,2\n0,2,0.25\n2,1,3.0\n", "a header that pandas wrote"),
        ("5 5 2\n1 3 0.5\n5 1 2\n", "could be its sizes"),
        ("".join(f"{i},{i * 5 % 7},{i * 3 % 7}\n" for i in range(7)), "counts its lines"),
        ("".join(f"{i % 7} {i % 5} {i * 60}\n" for i in range(200)), "could be times"),
        (rows("{u} {v}", "% sym unweighted\n% 9 4 4"), "promises 9 edges, but it has 3"),
        (rows("{u};{v};{w}", weights=("2", "1.500", "3")), "'1.500' could be a decimal or thousands"),
        (rows("{u};{v};{w}", weights=("0,5", "1.5", "3")), "both '0,5' and '1.5'"),
        (rows("{u},{v},{w}", "u,v,weight", ("1", "", "2")), "line 3 is '2,1,', but its weight"),
        ("u,v\n0,2\n#N/A,1\n", "line 3 is '#N/A,1', but nodes"),
        ("u,v,w\n0,,x\n1,2,3\n", "line 2 is '0,,x'"),
        ("u,v\nann,bob\n1,2\n", "line 2 is 'ann,bob'"),
        ("tag,u,v\n#cats,0,2\ndogs,2,1\n", "could be a comment or an edge"),
        ('u,v,label\n0,2,"a\n2,1,b\n', "quotes are broken"),
        ("0,1,\n1,2,5\n", "line 2 is '1,2,5', but the first edge"),
        ("0 2 {'weight': 1}\n2 1 {'weight': 0.", "line 2 .* a whole dictionary"),
        ("0,1\n0.0,2.0\n2.0,1.0\n", "a header that pandas wrote"),
        (",0\n0,5\n1,7\n", "one column beside its index"),
        ('"1" 4 2\n"2" 2 3\n"3" 7 1\n', "a row name that R wrote"),
        ("5 3 0\n1 4 2797\n1 9 3304\n2 7 4523\n", "could be times"),
        (rows("{u} {v}", "# Nodes: 400 Edges: 3000"), "promises 3000 edges, but it has 3"),
        ("#-c\n# GMT Tue Dec 29 10:00:00 2026\n#\n0 1 2\n1 0 2\n", "an adjacency list"),
        ("*Vertices 3\n*Edges\n1 2\n", "Pajek"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_it_is_refused_with_the_cause(load, text, cause):
    with pytest.raises(ValueError, match=cause):
        load(text)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("uv", "must be (source, target)"),
        ((0, -1), "must be (source, target)"),
        ((0, 3), "its 3 columns count from 0"),
        (("u", "x"), "'x', but its header has 'u', 'v' and 'w'"),
        (("u", 0), "one column twice"),
    ],
)
def test_wrong_columns(load, columns, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        load(rows("{u},{v},{w}", "u,v,w"), columns=columns)


def test_a_bipartite_graph_has_its_own_columns(load):
    assert load("% bip unweighted\n1 5\n2 1\n").shape == (3, 6)


def test_commands_and_workload_files_can_choose_columns(tmp_path):
    (tmp_path / "a.csv").write_text(rows("{i},{u},{v}", "batch,x,y"))
    assert described("a.csv:columns=x:2", tmp_path).shape == (5, 5)


@pytest.mark.parametrize("filler", [" ", "\t", ",", '"', "#", "%", "{", "1", "1 ", "\n"])
def test_long_runs_take_linear_time(load, filler):
    run = filler * 100_000
    start = time.process_time()
    for text in (f"{run}0 1\n", f"0 1{run}\n# a\n1 2\n", f"# {run}\nu,v\n0,1\n{run}1,2\n"):
        try:
            assert load(text).nnz > 0
        except ValueError as refusal:
            assert len(str(refusal)) < 1000
    assert time.process_time() - start < 3
