import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mil_lower
from mil_lower.conversion.label_lines import labels_in_lines
from mil_lower.conversion.labels import read_labels

LABELS = ["cat", "dog, large", "émeu"]


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return read_labels(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.txt", "cat\ndog, large\némeu"),
        ("windows.txt", "\ufeffcat\r\ndog, large \r\némeu\r\n\r\n \r\n"),
        ("line.txt", 'cat, "dog, large", émeu\n'),
        ("numbered.txt", "0 cat\n1 dog, large\n2 émeu"),
        ("from_one.txt", "001.cat\n002.dog, large\n003.émeu"),
        ("titled.txt", "# My classes\nid\tname\n2\témeu\n0\tcat\n1\tdog, large"),
        ("entries.txt", "0: 'cat',\n2: 'émeu',\n1: \"dog, large\""),
        ("trailing.txt", "cat 0\ndog, large 1\némeu 2"),
        ("dict.txt", "{2: 'émeu',\n 0: 'cat',\n 1: 'dog, large'}"),
        ("list.txt", "['cat', 'dog, large', 'émeu']\n"),
        ("classes.py", "# Classes\nNAMES = (\n    'cat',\n    'dog, large',\n    'émeu',\n)\n"),
        ("list.JSON", "\ufeff" + json.dumps(LABELS)),
        ("config.json", json.dumps({"id2label": {"2": "émeu", "0": "cat", "1": "dog, large"}})),
        ("class_to_idx.json", json.dumps({"émeu": 2, "cat": 0, "dog, large": 1})),
        ("keras.json", json.dumps({"2": ["n03", "émeu"], "0": ["n01", "cat"], "1": ["n02", "dog, large"]})),
        ("coco.json", json.dumps({"categories": [{"id": n + 1, "name": LABELS[n]} for n in (2, 0, 1)]})),
        ("data.yaml", "nc: 3\nnames:\n  2: émeu\n  0: cat\n  1: dog, large\n"),
        ("audioset.csv", 'index,mid,display_name\n2,/m/c,émeu\n0,/m/a,cat\n1,/m/b,"dog, large"\n'),
        ("excel.csv", "My classes;;\n;;\nName;Photos;Id\némeu;40;2\ncat;9;0\ndog, large;40;1\nTotal;89;\n"),
        ("column.csv", 'label\ncat\n"dog, large"\némeu\n'),
        ("unnumbered.tsv", "wnid\tname\nn01\tcat\nn02\tdog, large\nn03\témeu\n"),
    ],
)
def test_labels_files(tmp_path, name, text):
    assert read(tmp_path, name, text) == LABELS


@pytest.mark.parametrize(
    "labels",
    [
        ["1 star", "2 stars", "3 stars"],
        ["class 1", "class 0"],
        ["0", "2", "1"],
        ["0-2", "3-9", "10-19"],
        ["0.5 litre", "1.5 gallons"],
        ["Boeing 747", "Airbus 320"],
        ["[PAD]", "[UNK]", "(noise)"],
        ["n01 tench, Tinca tinca", "n02 goldfish"],
        ["cat", "7 Up", "dog"],
    ],
)
def test_numbers_and_brackets_that_are_part_of_the_names(tmp_path, labels):
    assert read(tmp_path, "labels.txt", "\n".join(labels)) == labels


def test_yaml_has_no_truth_values(tmp_path):
    assert read(tmp_path, "words.yml", "names: [yes, no, on, 007]") == ["yes", "no", "on", "007"]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(st.text("abcé", min_size=1), min_size=2, max_size=9, unique=True).flatmap(
        lambda names: st.permutations([*enumerate(names)])
    ),
    st.sampled_from(["{}: {}", "{},{}", "{}\t{}", "{1}={0}"]),
    st.sampled_from([0, 1]),
)
def test_a_map_may_be_in_any_order(pairs, form, first):
    text = "\n".join(form.format(number + first, name) for number, name in pairs)
    assert labels_in_lines(text) == [name for _, name in sorted(pairs)]


TREES = ["oak", "ash", "elm", "fir", "yew", "box", "lime", "pine", "beech", "birch", "larch"]
FOLDERS = ["{}. {}", "{} {}", "{}.{}", "{}) {}", "{} - {}", "{1} {0}"]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("name", "form"), [*(("a.txt", form) for form in [*FOLDERS, "{}: {}"]), ("a.csv", "{},{}"), ("a.csv", "{}. {}")]
)
def test_numbered_lines_that_are_sorted_as_text_are_ambiguous(tmp_path, name, form, first):
    lines = [form.format(*pair) for pair in enumerate(TREES, first)]
    assert read(tmp_path, name, "\n".join(lines)) == TREES
    with pytest.raises(mil_lower.InvalidError, match=r"class \d is '\w+' by the order of the lines, but .* JSON list"):
        read(tmp_path, name, "\n".join(sorted(lines)))
    assert read(tmp_path, "a.json", json.dumps(sorted(lines))) == sorted(lines)


@pytest.mark.parametrize("form", FOLDERS)
def test_shuffled_names_of_folders_are_ambiguous(form):
    with pytest.raises(mil_lower.InvalidError, match="class 0 is 'elm' by the order of the lines, but 'oak' by"):
        labels_in_lines("\n".join(form.format(number, TREES[number]) for number in (2, 0, 1)))


@pytest.mark.parametrize("form", ["{}_{}", "{}-{}", "{0}", "class_{0}"])
def test_names_of_folders_that_hold_their_numbers_keep_their_order(tmp_path, form):
    folders = sorted(form.format(*pair) for pair in enumerate(TREES))
    assert read(tmp_path, "a.txt", "\n".join(folders)) == folders
    assert read(tmp_path, "class_to_idx.json", json.dumps({name: n for n, name in enumerate(folders)})) == folders


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "0 cat\n1 dog\n3 fox", "'0 cat' seem to number the classes, but 2 is missing. If the numbers are"),
        ("a.txt", "cat: 0\ndog: 0", "0 comes twice"),
        ("a.txt", "{0: 'cat',\n1: 'dog'", "nor a Python list or dict"),
        ("a.py", "NAMES = [print('cat')]", "nor a Python list or dict"),
        ("a.txt", "{'cat', 'dog'}", "no order"),
        ("a.json", '{"0": "cat", "2": "dog"}', "1 is missing"),
        ("a.json", '{"a": "cat"}', "a name for each class"),
        ("a.yaml", "names: [", "not valid YAML"),
        ("a.csv", "0,n01,cat\n1,n02,dog", "which column"),
        ("a.csv", "0,1,cat\n1,0,dog", "different orders"),
        ("a.csv", "", "a name for each class"),
    ],
)
def test_files_that_are_refused(tmp_path, name, text, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        read(tmp_path, name, text)
