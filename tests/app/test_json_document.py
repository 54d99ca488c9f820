"""The JSON reader against the standard library and NumPy, on each of its ways of parsing."""

import json
import math
import random

import numpy as np
import pytest

from tensorserve.codecs import json_document, json_long, json_outline
from tensorserve.codecs.dtypes import DTYPES_BY_NAME
from tensorserve.codecs.json_document import parse_object, plain
from tensorserve.codecs.json_tensors import read_data
from tensorserve.errors import UnreadableError
from tensorserve.kernels.errors import InvalidValueError, LimitError

NOT_FINITE = ["NaN", "Infinity", "-Infinity"]
INTEGERS = ["0", "1", "-0", "7", "100"]
FLOATS = ["0.5", "-1.25e-3", "2.0", "1E2", "1e-999", "0.12345678901234567890123", "-0.0"]
EXTREMES = [
    str(sign * 2**bits + n) for sign in (1, -1) for bits in (7, 53, 63, 64) for n in (-1, 0)
]
HUGE = ["1" * 21, "-" + "9" * 25, "1" * 21 + ".5", "1" * 21 + "e-3", "1e39", "1e999", "9" * 400]
STRINGS = ["", "a", "[1,2]", '"', "\\", '\\"', "{:}", "é\0\n", "😀", "NaN ", "true", ",,,"]
SCALARS = [
    INTEGERS,
    ["0", "1"],
    ["true", "false"],
    FLOATS,
    NOT_FINITE + [f'"{word}"' for word in NOT_FINITE],
    EXTREMES,
    HUGE,
    [json.dumps(text, ensure_ascii=escape) for text in STRINGS for escape in (True, False)],
]
STRAYS = ["null", "{}", "[]", "[1]", '{"a":[1]}', *(each for kind in SCALARS for each in kind)]
DAMAGE = [*'[]{},:"\\-.e1 ', "", "NaN", "true", "\xe9", "\n"]
DTYPES = [name for name in DTYPES_BY_NAME if "complex" not in name and name != "bfloat16"]


@pytest.fixture(params=["short", "modest", 7, 64, 4096])
def way(request, monkeypatch):
    """Sends small documents the way of larger ones. A number is the size of a long one's blocks."""
    if request.param != "short":
        monkeypatch.setattr(json_document, "_SHORT_BYTES", 0)
        monkeypatch.setattr(json_document, "_BYTES_PER_STEP", 1)
        monkeypatch.setattr(json_document, "_FEW", 1)
    if isinstance(request.param, int):
        monkeypatch.setattr(json_document, "_MODEST_BYTES", 0)
        monkeypatch.setattr(json_outline, "BLOCK_BYTES", request.param)
        monkeypatch.setattr(json_outline, "_SPARSE", 32 if request.param == 64 else 0)
        monkeypatch.setattr(json_long, "_SHORT_MARKS", 1)
    return random.Random(str(request.param))


def random_tensor(rng):
    scalars = [each for kind in rng.sample(SCALARS, rng.choice([1, 1, 2])) for each in kind]
    scalars = rng.sample(scalars, rng.randint(1, len(scalars)))
    strays, comma = rng.choice([0, 0, 0.04]), rng.choice([",", ", ", " ,\r\n\t"])

    def nested(shape):
        if rng.random() < strays:
            return rng.choice(STRAYS)
        if not shape:
            return rng.choice(scalars)
        return f"[{comma.join(nested(shape[1:]) for _ in range(shape[0]))}]"

    return nested(rng.choices([0, 1, 2, 3, 6], [1, 4, 4, 4, 4], k=rng.randint(1, 3)))


def random_value(rng, depth=0):
    if depth > 2 or (depth and rng.random() < 0.5):
        return rng.choice([random_tensor(rng), rng.choice(STRAYS)])
    values = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    if depth and rng.random() < 0.5:
        return f"[{','.join(values)}]"
    # The reader does not look into an array whose key comes again.
    keys = map(json.dumps, rng.sample(STRINGS, len(values)))
    return "{" + ",".join(map("{}:{}".format, keys, values)) + "}"


def damaged(rng, text):
    place = rng.randrange(len(text))
    return text[:place] + rng.choice(DAMAGE) + text[place + rng.randint(0, 1) :]


def expected_tensor(data, name):
    """What the manual promises, or None where it promises a refusal."""
    try:
        cells = np.array(data, object)
    except ValueError:
        return None
    values = cells.ravel().tolist()
    types = set(map(type, values))
    if name == "string":
        return cells if types <= {str} else None
    if types - {bool, int, float, str} or {v for v in values if type(v) is str} - {*NOT_FINITE}:
        return None
    if name is None and (types & {float, str} or not types):
        name = "float64"
    elif name is None:
        name = "bool" if types == {bool} else "uint64" if max(values) >= 2**63 else "int64"
    elif bool in types and name != "bool":
        return None
    if name.startswith("float"):
        try:
            wide = np.array([float(value) for value in values])
        except OverflowError:
            return None
        with np.errstate(over="ignore"):
            array = wide.astype(name)
        spelt = [type(value) is str for value in values]
        return array.reshape(cells.shape) if (np.isfinite(array) | np.bool_(spelt)).all() else None
    low, high = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
    for value in values:
        inexact = type(value) is float and not (value.is_integer() and abs(value) < 2**53)
        if type(value) is str or inexact or not low <= value <= high:
            return None
    return np.array(list(map(int, values)), name).reshape(cells.shape)


def read(text, name=None):
    return read_data(parse_object(text.encode(), 72)["x"], DTYPES_BY_NAME.get(name), None, "x")


def check_tensor(text, name, read):
    try:
        expected = expected_tensor(json.loads(text, parse_constant=str)["x"], name)
    except ValueError:
        expected = None
    try:
        got = read()
    except (InvalidValueError, UnreadableError):
        assert expected is None, (text, name)
    else:
        assert expected is not None, (text, name)
        np.testing.assert_array_equal(got, expected, f"{text} as {name}", strict=True)


def test_random_tensors_are_read_as_numpy_reads_them_or_refused(way):
    for _ in range(400):
        tensor = random_tensor(way)
        text = f'{{"x": {damaged(way, tensor) if way.random() < 0.2 else tensor}}}'
        for name in (None, way.choice(DTYPES), way.choice(["float64", "string"])):
            check_tensor(text, name, lambda text=text, name=name: read(text, name))


def test_each_row_of_a_list_of_tensors_has_its_own_type(way):
    for _ in range(150):
        tensor = random_tensor(way)
        parsed = parse_object(f'{{"x": {tensor}}}'.encode(), 72)["x"]
        # Python would write 1e999 back as Infinity.
        if isinstance(parsed, json_document.Numbers) and "1e999" not in tensor:
            for row, data in zip(parsed.rows(), json.loads(tensor), strict=True):
                text = json.dumps({"x": data})
                check_tensor(text, None, lambda row=row: read_data(row, None, None, "x"))


def test_random_documents_are_read_as_the_standard_library_reads_them(way):
    for _ in range(400):
        text = random_value(way)
        text = damaged(way, text) if way.random() < 0.4 else text
        try:
            expected = json.loads(text, parse_constant=str)
        except ValueError:
            expected = None
        try:
            got = plain(parse_object(text.encode(), 72))
        except UnreadableError:
            got = None
        assert repr(got) == repr(expected if type(expected) is dict else None), text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_as_windows_saves_it(way, encoding):
    document = {"é": "😀", "x": [[1.5, 2]] * 9}
    text = json.dumps(document, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    assert plain(parse_object(text.encode(encoding), 72)) == document


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}"), ("[1,1,", "]")])
def test_the_limit_on_nesting(way, opening, closing):
    def nested(depth):
        return f'{{"x":{opening * (depth - 1)}1{closing * (depth - 1)}}}'.encode()

    assert plain(parse_object(nested(9), 9)) == json.loads(nested(9))
    for depth in (10, 2000):
        with pytest.raises(LimitError, match="MAX_NESTING"):
            parse_object(nested(depth), 9)


def test_the_limit_on_values_outside_tensors_leaves_tensors_alone():
    def document(count):
        keys = ",".join(f'"{n}":1' for n in range(count))
        return f'{{"x":{[[1]] * 300_000},{keys}}}'.encode()

    most = json_long.MAX_LOOSE_VALUES // 2 - 2
    assert len(parse_object(document(most), 72)) == most + 1
    with pytest.raises(LimitError, match="250,000 keys and values"):
        parse_object(document(most + 1), 72)


@pytest.mark.parametrize(
    ("row", "last", "cause"),
    [
        ("[1]", "[1,1]", "ragged"),
        ("[1]", "[]", "ragged"),
        ("[]", "[1]", "ragged"),
        ("[]", "[null]", "None"),
        ("[[[[1]]]]", '[[[["a"]]]]', "'a'"),
        ("1", "1" * 30, "cannot hold"),
    ],
)
def test_a_mistake_far_into_a_tensor_is_named(row, last, cause):
    with pytest.raises(InvalidValueError, match=cause) as refusal:
        read(f'{{"x":[{f"{row}," * 2**19}{last}]}}')
    assert refusal.value.field == "x"


def test_complex_numbers_are_pairs(way):
    got = read('{"x": [[[1, 2], ["NaN", -0.5]], [[0, -Infinity], [3, 4]]]}', "complex64")
    expected = [[1 + 2j, complex(math.nan, -0.5)], [complex(0, -math.inf), 3 + 4j]]
    np.testing.assert_array_equal(got.view("f4"), np.complex64(expected).view("f4"), strict=True)


def test_a_document_is_unchanged_by_parsing_others_while_it_is_in_use():
    def parse(first, count):
        return parse_object(json.dumps({"x": list(range(first, first + count))}).encode(), 9)["x"]

    held = [parse(first, 2000) for first in (0, 5000)]
    assert parse(7, 3) == [7, 8, 9]
    assert [each.as_list()[::1999] for each in held] == [[0, 1999], [5000, 6999]]
