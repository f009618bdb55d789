"""What messages call a file."""

from cudaviz.trace.stacks import Frame, StackBuilder, place
from cudaviz.trace.tables import Tables


def test_files_of_one_name_are_told_apart_by_as_few_folders_as_will_do():
    names = {
        "/job/a/data/utils.py": "a/data/utils.py",
        "/job/b/data/utils.py": "b/data/utils.py",
        "C:\\job\\model\\utils.py": "model/utils.py",
        "/job/train.py": "train.py",
        # A library's namesake leaves the user's file its short name.
        "/env/site-packages/torch/train.py": "torch/train.py",
    }
    builder = StackBuilder()
    builder.intern(Frame(file, 1, "f") for file in names)
    tables = Tables(dict(stacks=builder.rows))
    assert {file: place(tables, file, None) for file in names} == names
