"""Read English prose aloud with a Piper voice, to make training speech.

python -m tools.synthesize_corpus OUT_DIR TEXT_FILE... --minutes 40
"""

import random
import re
import wave
from pathlib import Path

import typer
from huggingface_hub import hf_hub_download
from piper import PiperVoice
from rich.progress import Progress

VOICES = "rhasspy/piper-voices"
LJ_SPEECH_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PLAIN_SENTENCE = re.compile(r"[A-Z][a-z][A-Za-z ,;']{50,180}[.?!]")


def main(out: Path, texts: list[Path], minutes: float = 40, seed: int = 0) -> None:
    """Write one WAV file a sentence until there are MINUTES of speech."""
    prose = " ".join(word for text in texts for word in text.read_text("utf-8").split())
    sentences = sorted(set(PLAIN_SENTENCE.findall(prose)))
    random.Random(seed).shuffle(sentences)
    voice = PiperVoice.load(
        hf_hub_download(VOICES, LJ_SPEECH_VOICE), hf_hub_download(VOICES, f"{LJ_SPEECH_VOICE}.json")
    )
    out.mkdir(parents=True, exist_ok=True)
    with Progress() as progress:
        task = progress.add_task("Speaking", total=minutes * 60)
        for number, sentence in enumerate(sentences):
            with wave.open(str(out / f"{number:05}.wav"), "wb") as file:
                voice.synthesize_wav(sentence, file)
                progress.advance(task, file.getnframes() / file.getframerate())
            if progress.finished:
                break


if __name__ == "__main__":
    typer.run(main)
