import numpy as np
import pytest

from cudaviz.debugging.checks.arguments import judge
from cudaviz.debugging.checks.layout import DeviceArray
from cudaviz.debugging.checks.pointers import Use
from cudaviz.debugging.checks.signature import CType, Parameter


def scalar(code, name="value", lanes=1):
    ctype = CType(code[0], int(code[1:]), lanes)
    return Parameter(name, ctype.size * lanes, False, ctype)


def pointer(code="f4", name="data", lanes=1):
    return Parameter(name, 8, True, CType(code[0], int(code[1:]), lanes), use=Use("read"))


def on_gpu(array):
    return DeviceArray(array.dtype, array.shape, array.strides, array.flags.c_contiguous)


def verdicts(parameters, *arguments):
    return [(p.cause, p.severity) for _, p in judge("k", parameters, arguments)]


def severity(parameter, argument):
    return next((severity for _, severity in verdicts([parameter], argument)), None)


MATRIX = np.zeros((4, 8), "f4")


@pytest.mark.parametrize(
    ("code", "value", "expected"),
    [
        ("f4", np.float32(2), None),
        ("f4", 2.0, "error"),
        ("f4", 3, "error"),
        ("f4", np.int32(3), "error"),
        ("f4", 0.0, "info"),
        ("f4", float("nan"), "error"),
        ("f4", np.float32("nan"), None),
        ("f4", None, "error"),
        ("f8", 2.0, None),
        ("f8", 2, "error"),
        ("f8", np.float32(2), "error"),
        ("f2", np.float32(2), "error"),
        ("i4", 256, "info"),
        ("i4", -1, "info"),
        ("i4", 2**31, "error"),
        ("i4", 256.0, "error"),
        ("i4", True, "info"),
        ("i4", np.uint32(7), None),
        ("i4", np.array([7], "i4"), None),
        ("i8", 256, None),
        ("i8", np.int32(256), "error"),
        ("u8", 256, None),
        ("u4", -1, "error"),
        ("b1", True, None),
        ("b1", 1, "info"),
        ("b1", 256, "error"),
        ("c8", 1j, "error"),
        ("c16", 1j, None),
        ("i4", 2**70, None),
    ],
)
def test_scalars(code, value, expected):
    assert severity(scalar(code), value) == expected


def test_a_message_names_position_parameter_and_what_arrives():
    ((position, problem),) = judge("fill", [pointer(), scalar("f4")], [on_gpu(MATRIX), 3])
    assert position == 1
    assert problem.message == (
        "In `fill`, argument 1 (`value`) is a 4-byte float, but got an 8-byte integer "
        "(the Python int 3), which the kernel reads as 4e-45."
    )
    assert "np.float32" in problem.fix


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (None, None),
        (0, None),
        (0x7F00_0000_0000, None),
        (256, "error"),
        (2.0, "error"),
        (np.zeros(1, "f4"), "error"),
        (np.zeros(9, "f4"), "error"),
        ([1.0, 2.0], "error"),
        (object(), None),
    ],
)
def test_other_things_for_a_pointer(argument, expected):
    assert severity(pointer(), argument) == expected


@pytest.mark.parametrize(
    ("parameter", "dtype", "expected"),
    [
        (pointer("f4"), "f4", None),
        (pointer("f4"), "f8", "error"),
        (pointer("f4"), "i4", "error"),
        (pointer("i4"), "i8", "error"),
        (pointer("i4"), "?", "error"),
        (pointer("c8"), "c16", "error"),
        (pointer("c8"), "f4", "error"),
        (pointer("f4"), "c8", "info"),
        (pointer("u4"), "i4", "info"),
        (pointer("u1"), "f8", "info"),
        (pointer("f4", lanes=4), "f4", None),
        (pointer("f4", lanes=2), "c8", None),
        (pointer("f4", lanes=4), "f8", "error"),
        (pointer("f4"), "f4,f4", None),
        (pointer("f4")._replace(type=None), "i2", None),
        (pointer("f4")._replace(use=Use()), "i2", None),
        (scalar("f4"), "f4", "error"),
        (scalar("u8"), "f4", None),
    ],
)
def test_dtypes(parameter, dtype, expected):
    assert severity(parameter, on_gpu(np.zeros(4, dtype))) == expected


def test_a_zero_dimensional_array_is_no_address():
    assert severity(scalar("i8"), on_gpu(np.zeros((), "i8"))) == "error"


@pytest.mark.parametrize(
    ("view", "numbers", "expected"),
    [
        (MATRIX[1:3], {}, None),
        (MATRIX.T, dict(n=32), "warning"),
        (MATRIX.T, dict(rows=8, columns=4), "warning"),
        (MATRIX.T, dict(rows=8, columns=4, s0=1, s1=8), "info"),
        (MATRIX.T, dict(rows=8, columns=4, lda=8), "info"),
        (MATRIX[:, :5], dict(rows=4, columns=5), "warning"),
        (MATRIX[:, :5], dict(rows=4, columns=5, width=8), "info"),
        (MATRIX[:, :5], dict(pitch=32), "info"),
        (MATRIX[0, ::-1], dict(n=8), "warning"),
        (MATRIX[0, :4:2], dict(n=2), "warning"),
        (np.broadcast_to(MATRIX[0], (4, 8)), dict(n=32), "warning"),
    ],
)
def test_views(view, numbers, expected):
    parameters = [pointer(), *(scalar("i8", name) for name in numbers)]
    found = verdicts(parameters, on_gpu(view), *numbers.values())
    assert found == ([("layout", expected)] if expected else [])


def test_views_with_an_array_of_strides_or_all_alike_are_remarks():
    strides = [pointer(), pointer("i8", "strides")]
    assert verdicts(strides, on_gpu(MATRIX.T), on_gpu(np.zeros(2, "i8"))) == [("layout", "info")]
    assert verdicts([pointer()] * 2, *[on_gpu(MATRIX.T)] * 2) == [("layout", "info")] * 2
    assert verdicts([pointer()] * 2, *[on_gpu(MATRIX[:, ::2])] * 2) == [("layout", "warning")] * 2


def test_another_device():
    array = on_gpu(MATRIX)._replace(other_device=1)
    assert verdicts([pointer()], array) == [("device", "info")]
    assert verdicts([pointer()], array._replace(reachable=False)) == [("device", "error")]


def test_a_wrong_count_is_the_only_thing_said():
    assert verdicts([pointer(), scalar("f4")], 2.0) == [("count", "error")]
    assert verdicts([], 2.0) == [("count", "error")]


def test_with_sizes_alone_only_sizes_are_judged():
    four, eight, struct = (Parameter(size=size) for size in (4, 8, 24))
    assert [severity(four, value) for value in (3, 2.0, 2**40)] == [None, "error", "error"]
    assert [severity(eight, value) for value in (3, 2.0, np.int32(1))] == [None, None, "error"]
    assert severity(eight, on_gpu(MATRIX.astype("i2"))) is None
    assert severity(struct, on_gpu(MATRIX.T)) is None


def test_with_no_signature_only_host_arrays_are_judged():
    assert verdicts([Parameter()] * 3, 2.0, on_gpu(MATRIX.T), MATRIX) == [("host_array", "error")]


@pytest.mark.parametrize("argument", [on_gpu(MATRIX.T), on_gpu(MATRIX.astype("f8")), MATRIX])
@pytest.mark.parametrize("mode", ["read", "write", "atomic"])
def test_a_fix_that_passes_a_copy_does_not_lose_the_output(argument, mode):
    ((_, problem),) = judge("k", [pointer()._replace(use=Use(mode))], [argument])
    assert ("copy it back" in problem.fix) == (mode != "read")


@pytest.mark.parametrize(("value", "can_convert"), [(256.0, True), (2**32, False), (2.5, False)])
def test_a_conversion_is_advised_only_if_it_keeps_the_value(value, can_convert):
    ((_, problem),) = judge("k", [scalar("i4")], [value])
    assert ("np.int32" in problem.fix) == can_convert
