import torch
from PIL import Image, ImageCms

from lit_ceq.color.encodings import rgb_to_lab, rgb_to_linear


def test_lightness_agrees_with_littlecms_and_gray_has_no_chroma():
    levels = torch.arange(256, dtype=torch.uint8).view(1, 256, 1).expand(1, 256, 3)
    profiles = map(ImageCms.createProfile, ("sRGB", "LAB"))
    theirs = ImageCms.profileToProfile(Image.fromarray(levels.numpy()), *profiles, outputMode="LAB")
    lightness = torch.tensor(list(theirs.getchannel("L").tobytes())) * 100 / 255
    ours = rgb_to_lab(levels.permute(2, 0, 1) / 255)[:, 0]
    assert (ours[0] - lightness).abs().max() < 0.5
    assert ours[1:].abs().max() < 1e-3


def test_the_primaries_have_their_published_coordinates():
    published = [[53.24, 80.09, 67.20], [87.73, -86.18, 83.18], [32.30, 79.19, -107.86]]
    ours = rgb_to_lab(torch.eye(3).view(3, 3, 1, 1)).flatten(1)
    torch.testing.assert_close(ours, torch.tensor(published), atol=0.05, rtol=0)
    assert abs(float(rgb_to_linear(torch.tensor(0.5))) - 0.2140) < 1e-4
