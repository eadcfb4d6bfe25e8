import pytest

from tests.support.corpus import image_bytes, make_corpus, write_tar
from tests.support.operating import tokenize
from tests.support.showing import CAPTION


@pytest.fixture(scope="session")
def tokens(tmp_path_factory, tiny_model):
    corpus = make_corpus(tmp_path_factory.mktemp("show") / "corpus", 2, 3)
    for name in "ab":
        members = {"same.jpg": image_bytes(), "same.txt": name.encode()}
        members |= {
            f"{name}.png": image_bytes(1, (320, 256), "PNG"),
            f"{name}.txt": CAPTION.encode(),
        }
        members |= {f"{name}junk.jpg": b"junk", f"{name}small.jpg": image_bytes(2, (20, 20))}
        write_tar(corpus / "part" / f"{name}.tar", members)
    return tokenize(corpus, tiny_model, min_side=30)
