import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_data_plugin.fitting.coordinates import find_pixel_coordinates
from vlm_data_plugin.types import Row

COORDINATES = [
    '[{"point_2d": [1204, 636], "label": "save"}]',
    '{"xmin": 400, "ymin": 300, "xmax": 450, "ymax": 380}',
    '{"label": "cat", "ymin": 300, "xmin": 400}',
    '{"name": "a", "left": 10, "top": 20, "width": 30, "height": 40, "kind": "b"}',
    '{"polygon": [[400, 300], [450, 300], [450, 380], [400, 380]]}',
    '{"segmentation": [400.5, 300, 450, 300, 450, 380]}',
    json.dumps({"at": [400, 300]}, indent=4),
    json.dumps({"arguments": json.dumps({"action": "tap", "x": 400, "y": 300})}),
    json.dumps({"arguments": json.dumps({"at": ["400", "300"]}, indent=2)}),
    "The button is at (400, 300).",
    "The button is at 400, 300.",
    "[-14, 254, 190, 400]",
    "(\u221214, \u221225)",
    "(400px, 300px)",
    "[400 300]",
    "Der Knopf ist bei (400; 300).",
    "按钮在\uff08\uff14\uff10\uff10\uff0c300\uff09处",
    "位置是【400、300】",
    "x坐标为400\uff0cy坐标为300",
    '{"横": 400, "纵": 300}',
    "الزر عند (\u0664\u0660\u0660\u060c \u0663\u0660\u0660)",
    "<|box_start|>(12,40),(300,412)<|box_end|>",
    "<point>400 300</point>",
    '<point x="400" y="300" alt="save">save</point>',
    '<click at="400,300"/>',
    "<bndbox><xmin>400</xmin>\n<ymin>300</ymin></bndbox>",
    "pyautogui.click(x=400, y=300, button='left')",
    "pyautogui.click(400, 300, button='left')",
    "swipe startX: 40, startY: 30 quickly",
    "center_x=400 center_y=300",
    "cat: 10,20,300,400\ndog: 1,2,3,4",
    "click 400 300",
    "Click at 412, 305 to open the menu.",
    "Answer: **412, 305**!",
    "412,305",
    "Tap 540 1200 and then wait.",
    'style="left:120px; top:45px"',
    "\u0445=412, \u0443=305",
    "点击412\uff0c305。",
    "The cat is at 120, 45, 380, 290 in the picture.",
    '["cat", 120, 45, 380, 290]',
    'drag(412, 305, "left")',
    '{"action":"click","left":412,"top":305}',
    "{<120><45><380><290>}",
    "<loc_120><loc_45><loc_380><loc_290>",
    "<left>120</left><top>45</top><right>380</right><bottom>290</bottom>",
    "<412, 305>",
    "cat 120 45 380 290\ndog 400 50 600 300",
    "120,45,380,45,380,90,120,90,HELLO",
    "| cat | 120 | 45 | 380 | 290 |",
    "box:\n- 120\n- 45\n- 380\n- 290",
    "x is 412 and y is 305",
    "$\\left(412, 305\\right)$",
    "Click at 412,305.",
    "It is in row 305, column 412.",
    "It is 412 pixels from the left edge.",
    "It is about 40 px below the logo.",
    "It is in the 305th row.",
    "在第305行",
    "横坐标412\uff0c纵坐标305。",
    "About 412 across and 305 down.",
    "See pages 12, 13.",  # any pair counts, since a miss costs more than a false alarm
    "The scores were 12, 15, 18.",
]
PROSE = [
    "How many cups? Choose from 1, 2, 3 or 4.",
    "Espresso is strong [1][2].",
    "They met twice (2019, 2020).",
    "In 2019, 300 people came, and in 2020, 450 did.",
    "It opened on May 5, 2020.",
    "He was born on March 3, 1879.",
    "Sales rose in 2019, 2020, 2021, 2022 and 2023.",
    "It costs 120 or 200 euros, or $120, $150, $200, $250.",
    r"The answer is \frac{12}{25}, or \dfrac{120}{250}.",
    'Price: <b>1,299</b>, or as JSON {"price": "1,299"}',
    "2 x 3 panes y 4 peras",
    "It came from 192.168.10.12 at 2020-05-12 10:30:15.",
    "It rained in 2019, 2020. Then it stopped.",
    "It costs $1,299.99, or 1,200 euros (about $1,300).",
    "1,200",
    "The city has grown (1,200,000) since 12/05/2020 (2020-05-12), at 10:30, 11:45.",
    "There are 3 cats, 12 dogs and 40 birds.",
    "Call (555) 123-4567.",
    "A box of 12 is 4 x 3, and every 5 years they pay 30.",
    "Max 40, May 12.",
    "The screen is 1920x1080, 2 years old.",
    "会议于2020年5月12日举行\uff0c共有300人\uff0c花费1,200元。",
    "[0.12, 0.4, 0.9, 1.0]",
    '{"x1": 0.4, "y1": 0.3, "x2": 0.5, "y2": 0.6}',
    '{"bbox_2d": [0, 0, 1, 1]}',
]

# For a model that grounds on a scale up to 1000.
NAMED_ABOVE_1000 = ["click(x=1204, y=636)", '{"bbox": [10, 20, 1300, 400]}', '{"click": [1204, 636]}', "Tap 540 1200."]
NAMED_ABOVE_1000 += ["The cup is in [120, 340, 1560, 1280]."]
OTHERS = [
    "[120, 340, 560, 980]",
    "[2019, 2020, 2021, 2022]",
    '{"click": [700, 500]}',
    "x=1000, y=1000",
    "as shown before [12, 13].",
    "| North | 1200 | 980 | 1430 | 160 |",
    "Tel. 555 0142",
    "It is 1412 pixels from the left edge.",
    "The point was made in 1999, 2004 and 2010.",
]


def find(row, grounds_in_pixels=True):
    return find_pixel_coordinates(row, grounds_in_pixels)


def said(content, role="assistant", **more):
    return ({"role": role, "content": content, **more},)


@pytest.mark.parametrize("text", COORDINATES)
def test_coordinates_are_found(text):
    assert find(Row(said(text)))


@pytest.mark.parametrize("text", PROSE)
def test_other_numbers_are_not(text):
    assert find(Row(said(text))) is None


@pytest.mark.parametrize("text", NAMED_ABOVE_1000 + OTHERS)
def test_a_model_that_does_not_ground_in_pixels_needs_a_named_coordinate_above_1000(text):
    assert bool(find(Row(said(text)), grounds_in_pixels=False)) == (text in NAMED_ABOVE_1000)


@pytest.mark.parametrize(
    "row",
    [
        Row(said("Click at (4, 30).", "system")),
        Row(said("No."), replies={"rejected": said("(4, 30)")}),
        Row(said({"name": "click", "arguments": {"at": [4, 30]}}, "tool_call")),
        Row(said({"name": "click", "arguments": {"button": "left", "x": 4, "y": 30}}, "tool_call")),
        Row(said("", tool_calls=[{"function": {"arguments": '{"at": [4, 30]}'}}])),
        Row(said("Here."), fields={"target": [[4, 30, 50, 60]]}),
    ],
)
def test_they_are_found_anywhere_in_the_row(row):
    assert "4" in find(row)


def test_a_record_that_states_the_size_of_its_image_has_none():
    assert find(Row(said("Yes.", loss_scale=2), fields={"id": 7, "width": 640})) is None
    assert find(Row(said("Yes."), fields={"width": 640, "height": 480})) is None


@given(
    st.text(max_size=30),
    st.sampled_from([2, 4]).flatmap(lambda count: st.lists(st.integers(-9999, 9999), min_size=count, max_size=count)),
    st.sampled_from(["()", "[]", "\uff08\uff09"]),
    st.sampled_from([",", ", ", " , ", "\uff0c", ",\n  "]),
    st.text(max_size=30),
)
def test_any_bracketed_pair_or_quadruple_counts(before, values, brackets, comma, after):
    text = before + brackets[0] + comma.join(map(str, values)) + brackets[1] + after
    assert find(Row(said(text))) or max(map(abs, values)) <= 9 or all(1500 <= abs(v) < 2100 for v in values)
