import keras
import pytest

import keras_resnet as kr
from keras_resnet.models.backbone import parts, total


def shapes_only(*arguments, **options):
    with keras.StatelessScope(initialize_variables=False):
        return kr.ResNet(*arguments, **options)


@pytest.mark.parametrize(
    ("depth", "options", "parameters", "millions", "digits"),
    [
        (18, {}, 11_689_512, 1814, 0),
        (34, {}, 21_797_672, 3664, 0),
        (50, {}, 25_557_032, 3858, 0),
        (50, {"version": "v1.5"}, 25_557_032, 4089, 0),
        (101, {}, 44_549_160, 7570, 0),
        (152, {}, 60_192_808, 11282, 0),
        (20, {}, 269_722, 40.55, 2),
        (32, {}, 464_154, 68.86, 2),
        (44, {}, 658_586, 97.17, 2),
        (56, {}, 853_018, 125.49, 2),
        (110, {}, 1_727_962, 252.89, 2),
        (1202, {}, 19_421_274, 2829.24, 2),
    ],
)
def test_the_papers_counts(depth, options, parameters, millions, digits):
    counted = total(shapes_only(depth, **options))
    assert (counted.parameters, round(counted.multiply_adds / 1e6, digits)) == (parameters, millions)


@pytest.mark.parametrize(
    ("depth", "options", "parameters"),
    [
        (34, {"shortcut": "A"}, 21_623_848),
        (34, {"shortcut": "none"}, 21_623_848),
        (34, {"shortcut": "C"}, 22_716_840),
        # timm's resnext50_32x4d, seresnet50, resnet50d and wide_resnet50_2.
        (50, {"groups": 32, "group_width": 4}, 25_028_904),
        (50, {"squeeze_excite": 1 / 16}, 28_088_024),
        (50, {"stem": "deep", "shortcut": "D"}, 25_576_264),
        (50, {"group_width": 128}, 68_883_240),
    ],
)
def test_the_variants_parameters(depth, options, parameters):
    assert total(shapes_only(depth, **options)).parameters == parameters


def test_odd_sizes_round_up():
    shapes = [part.shape for part in parts(shapes_only(34, input_shape=(225, 225, 3)))]
    assert shapes == [(57, 57, 64), (57, 57, 64), (29, 29, 128), (15, 15, 256), (8, 8, 512), (1000,)]


def test_small_images_get_the_small_stem_unless_told_otherwise():
    assert parts(shapes_only(18, input_shape=(64, 64, 1)))[0].shape == (64, 64, 64)
    assert parts(shapes_only(18, input_shape=(64, 64, 1), stem="7x7"))[0].shape == (16, 16, 64)
