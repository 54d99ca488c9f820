"""Text in pieces."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorserve.models.generation.text import Transcript
from tensorserve.models.tokenizer.tokenizer import read_tokenizer
from tests.text_makers import write_decoder

PARTS = [" ", ".", "'", "n", "t", "s", "v", "re", "é", "世", "🤖"]
texts = st.lists(st.sampled_from(PARTS), min_size=1, max_size=14).map("".join)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_decoder(folder := tmp_path_factory.mktemp("text"))
    return read_tokenizer(folder / "1")[0]


def pieces(transcript, content):
    for index, byte in enumerate(content):
        yield transcript.add([byte], index == len(content) - 1)
        if transcript.stopped:
            return


@given(st.binary(min_size=1, max_size=20))
def test_pieces_join_to_the_whole_whatever_the_bytes(tokenizer, content):
    made = pieces(Transcript(tokenizer, False, []), content)
    assert "".join(made) == content.decode(errors="replace")


@given(texts)
def test_spaces_are_cleaned_as_in_the_whole_text(tokenizer, text):
    whole = Transcript(tokenizer, True, []).add(text.encode(), True)
    assert "".join(pieces(Transcript(tokenizer, True, []), text.encode())) == whole


def test_cleaning_is_that_of_transformers(tokenizer):
    assert Transcript(tokenizer, True, []).add(b"I do n ' t , no .", True) == "I don't, no."


@given(texts, st.lists(st.sampled_from(PARTS), min_size=1, max_size=2).map("".join))
def test_no_part_of_a_stop_string_is_sent(tokenizer, text, stop):
    transcript = Transcript(tokenizer, False, [stop])
    assert "".join(pieces(transcript, text.encode())) == text.partition(stop)[0]
    assert transcript.stopped == (stop in text) == transcript.would_stop(text.encode())
