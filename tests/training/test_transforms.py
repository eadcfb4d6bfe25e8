import io

import pytest
import torch
from PIL import Image

from pipeline import CaptionTokenizer, ImageTransform
from pipeline.errors import UsageError
from tests.support.corpus import image_bytes


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("size", [(300, 280), (200, 331), (40, 30)])
def test_images_equal_open_clips(train, size):
    import open_clip

    image = Image.open(io.BytesIO(image_bytes(3, size)))
    torch.manual_seed(1)
    expected = open_clip.image_transform(224, is_train=train)(image)
    torch.manual_seed(1)
    assert torch.equal(ImageTransform(train=train)(image), expected)


def test_any_mode_gives_three_channels_of_the_chosen_size_and_type():
    pixels = ImageTransform(32, dtype=torch.float16)(Image.new("L", (50, 70), 255))
    assert (pixels.shape, pixels.dtype) == ((3, 32, 32), torch.float16)
    assert pixels[:, 0, 0].tolist() == pytest.approx([1.930, 2.075, 2.146], abs=2e-3)


def test_captions_get_clips_ids():
    cat = [49406, 320, 1125, 539, 320, 2368, 49407]
    assert CaptionTokenizer()("a photo of a cat").tolist() == cat + [0] * 70
    assert CaptionTokenizer(7)(["A photo of a  cat", ""]).tolist() == [
        cat,
        [49406, 49407, *[0] * 5],
    ]
    assert CaptionTokenizer()([]).shape == (0, 77)


def test_an_overlong_caption_is_an_error_or_keeps_its_end_mark():
    with pytest.raises(UsageError, match=r"needs 7 ids.*truncate=True"):
        CaptionTokenizer(6)("a photo of a cat")
    cut = CaptionTokenizer(6, truncate=True)("a photo of a cat")
    assert cut.tolist() == [49406, 320, 1125, 539, 320, 49407]


def test_a_caption_cannot_spell_a_mark():
    ids = CaptionTokenizer()("a <end_of_text> b &lt;START_OF_TEXT&gt; c").tolist()
    assert (ids.count(49406), ids.count(49407)) == (1, 1)
