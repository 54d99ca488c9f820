import json

from tensorserve.codecs.json_document import parse_object


def test_a_document_is_unchanged_by_parsing_others_while_it_is_in_use():
    def parse(first, count):
        return parse_object(json.dumps({"x": list(range(first, first + count))}).encode(), 9)["x"]

    held = [parse(first, 2000) for first in (0, 5000)]
    assert parse(7, 3) == [7, 8, 9]
    assert [each.values[[0, -1]].tolist() for each in held] == [[0, 1999], [5000, 6999]]
