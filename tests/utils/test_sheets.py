"""Labels in other scripts."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image, ImageDraw, ImageFont, ImageOps, features

from samestep.utils.sheets import contact_sheet, wrap
from samestep.utils.text import fonts


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The machine then has one font, in which 猫 is a black square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 900), (900, 900), (900, 0)):
        pen.lineTo(corner)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "cat"])
    builder.setupCharacterMap({ord("猫"): "cat"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "cat": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "cat": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Square", "styleName": "Regular"})
    builder.setupPost()
    builder.save(tmp_path / "square.ttf")
    (tmp_path / "damaged.ttf").write_text("no font")
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: list(map(str, tmp_path.glob("*.ttf"))))
    forget_fonts()
    yield
    forget_fonts()


def forget_fonts():
    for each in (fonts._installed, fonts._file_for, fonts._note_once):
        each.cache_clear()


def ink(picture):
    dark = ImageOps.invert(picture.convert("L"))
    return np.asarray(dark.crop(dark.getbbox()))


def test_chinese_comes_from_an_installed_font_and_is_broken_into_lines(installed, capsys):
    assert (ink(contact_sheet([(None, "猫")]))[1:-1, 1:-1] == 255).all()
    assert [line for line, _ in wrap("猫" * 30, 160, 4)] == ["猫" * 14, "猫" * 14, "猫" * 2]
    assert not capsys.readouterr().err
    contact_sheet([(None, "犬")])
    assert "no installed font" in capsys.readouterr().err


@pytest.mark.skipif(not features.check_feature("raqm"), reason="Pillow finds no FriBiDi")
def test_arabic_is_joined_and_runs_from_the_right(installed):
    # The initial, medial and final forms of its letters, from the left, with no layout at all.
    font = ImageFont.truetype(fonts.font_folder() / "DejaVuSans.ttf", 11, layout_engine=ImageFont.Layout.BASIC)
    expected = Image.new("L", (60, 30), 255)
    ImageDraw.Draw(expected).text((5, 5), "\ufe90\ufee0\ufedb", 0, font)
    sheet = contact_sheet([(None, "\u0643\u0644\u0628")])
    profiles = [ink(each).sum(1) for each in (sheet, expected)]
    assert np.corrcoef(*profiles)[0, 1] > 0.98 and abs(ink(sheet).shape[1] - ink(expected).shape[1]) <= 1
    assert ink(sheet)[0].argmax() > ink(sheet).shape[1] / 2  # its tall letters come first
    assert ImageOps.invert(sheet).getbbox()[0] > sheet.width / 2
    assert (
        ink(contact_sheet([(None, "\u0643\u0644\u0628 猫")]))[2:8, 2:8] == 255
    ).all()  # the later word is on the left
