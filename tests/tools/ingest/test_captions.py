"""Each caption format, as people save it, reads like its clean twin or names the cause."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.tools.ingest.captions import read_caption_file, read_sidecar
from pipeline.tools.ingest.columns import CaptionError
from pipeline.tools.ingest.options import IngestOptions

ROWS = [
    ("a.jpg", "A dog runs, fast; far | away."),
    ("a.jpg", '"Olé" on a café sign'),
    ("b c.PNG", "Two\tcats\u2028and\x85one\x0cmore"),
    ("d/e.jpg", "NA"),
]
CAPTIONS = {"a.jpg": [ROWS[0][1], ROWS[1][1]], "b c.PNG": [ROWS[2][1]], "d/e.jpg": ["NA"]}
NAMES = list(CAPTIONS)


def read(data, **options):
    data = data.encode() if isinstance(data, str) else data
    return read_caption_file(io.BytesIO(data), len(data), IngestOptions(**options))


def lines(template, header=""):
    return header + "".join(template.format(*row, number=n) + "\n" for n, row in enumerate(ROWS))


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


RECORDS = [{"file_name": name, "text": text} for name, text in ROWS]
COCO = {
    "images": [{"id": number, "file_name": name} for number, name in enumerate(NAMES)],
    "annotations": [{"image_id": NAMES.index(name), "caption": text} for name, text in ROWS],
}
TABLES = {
    "no header": lines("{}\t{}"),
    "no header, commas": table(ROWS),
    "Flickr8k": lines("{}#{number}\t{}"),
    "Flickr30k": lines("{}| {number}| {}", "image_name| comment_number| comment\n"),
    "Flickr30k, no header": lines("{}| {number}| {}"),
    "OpenCLIP": table([("filepath", "title"), *ROWS], delimiter="\t"),
    "OpenCLIP, unquoted": lines("{1}\t{0}", "title\tfilepath\n"),
    "commas": table([("image", "caption"), *ROWS]),
    "commas, unquoted": lines("{},{}", "image,caption\n"),
    "semicolons": table([(" File Name ", "CAPTION"), *ROWS], delimiter=";"),
    "all quoted": table([("Image_Path", "Text"), *ROWS], quoting=csv.QUOTE_ALL),
    "backslashes": table(
        [("file", "text"), *ROWS], quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"
    ),
    "more columns": table([("", "text", "id", "file"), *((0, t, 7, n) for n, t in ROWS)]),
}
FORMATS = {
    **TABLES,
    "JSON Lines": "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in RECORDS),
    "JSON list": json.dumps(RECORDS, indent=1),
    "JSON mapping": json.dumps(CAPTIONS, indent=1),
    "COCO": json.dumps(COCO, indent=1, ensure_ascii=False),
}
SAVED = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_captions_however_it_was_saved(format, saved):
    assert list(read(SAVED[saved](FORMATS[format])).items()) == list(CAPTIONS.items())


@pytest.mark.parametrize(
    "title", ["Captions\n\n", "Captions\t\t\n", "# by hand, 2024\n", "sep=;\n"]
)
@pytest.mark.parametrize("format", TABLES)
def test_a_title_above_the_table_is_passed_over(format, title):
    assert read(title + TABLES[format]) == CAPTIONS


@pytest.mark.parametrize("format", ["no header", "commas", "JSON Lines"])
def test_files_that_were_joined_with_cat_give_the_captions_of_both(format):
    data = FORMATS[format].encode("utf-8-sig")
    assert read(data + data) == {name: texts * 2 for name, texts in CAPTIONS.items()}


def test_parquet_holds_a_caption_or_a_list_in_each_row():
    names, texts = zip(*ROWS, strict=True)
    assert read(parquet(file_name=names, TEXT=texts, width=[1] * 4)) == CAPTIONS
    images = [{"path": name, "bytes": b""} for name in NAMES]
    assert read(parquet(image=images, captions=list(CAPTIONS.values()))) == CAPTIONS


@given(
    st.lists(st.text('ab ,;|\t"\n\\é\u2028#', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(texts, separator, quoting):
    rows = [("file", "caption", "width"), *(("a.jpg", text, 5) for text in texts)]
    found = read(table(rows, delimiter=separator, quoting=quoting))
    assert found == {"a.jpg": [text.strip() for text in texts]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'a.jpg\t"Open quote\nb.jpg\tplain\nc.jpg\ta nail of 6"\n',
            {"a.jpg": ['"Open quote'], "b.jpg": ["plain"], "c.jpg": ['a nail of 6"']},
        ),
        ('a.jpg\t" One " and " two "\n', {"a.jpg": ['" One " and " two "']}),
        ("image_name| comment_number| comment\na.jpg| 4   A dog .\n", {"a.jpg": ["A dog ."]}),
        ("a.jpg\t\nb.jpg\nc.jpg\tcat\0\n", {"a.jpg": [], "b.jpg": [], "c.jpg": ["cat"]}),
        ("file,caption_1,caption_2\na.jpg,one,two\n", {"a.jpg": ["one", "two"]}),
        ("image_id;caption\n007;a spy\n", {"007": ["a spy"]}),
        ("a cat\ta.jpg\n", {"a.jpg": ["a cat"]}),
        ("[1] #2, x.jpg\tsee b.jpg, too\n", {"[1] #2, x.jpg": ["see b.jpg, too"]}),
        ('{"file": "a.jpg", "text": null}\n{"File": 7, "Text": 8}', {"a.jpg": [], "7": ["8"]}),
        ('{"file": "a.jpg", "text": "half \\ud83d"}', {"a.jpg": ["half ?"]}),
    ],
)
def test_odd_rows_read_right(text, expected):
    assert read(text) == expected


def test_an_annotation_of_an_unknown_image_is_not_lost():
    stray = {**COCO, "annotations": [*COCO["annotations"], {"image_id": 9, "caption": "who?"}]}
    assert read(json.dumps(stray)) == {**CAPTIONS, "image_id 9": ["who?"]}


@pytest.mark.parametrize(
    ("data", "cause", "options"),
    [
        ("file,title,caption\na.jpg,x,cat\n", "'title', 'caption'", {"caption_column": "Caption"}),
        ("file,path,text\nb.jpg,a.jpg,cat\n", "'file', 'path'", {"image_column": "path"}),
        (
            "Bild;Inhalt\na.jpg;cat\n",
            "columns are 'Bild', 'Inhalt'",
            {"image_column": "bild", "caption_column": "2"},
        ),
        ("file,url\na.jpg,cat\n", "known to hold the caption", {"caption_column": "url"}),
        ("a.jpg\t640\tcat\n", "has no header", {"caption_column": "3"}),
        ('{"file": "a.jpg", "blip": "cat"}', "'file', 'blip'", {"caption_column": "blip"}),
        ("a.jpg\tcat\xa0\n".encode("cp1252"), "line 1.*--encoding", {"encoding": "cp1252"}),
    ],
)
def test_an_ambiguous_file_gets_a_message_and_flags_settle_it(data, cause, options):
    with pytest.raises(CaptionError, match=cause):
        read(data)
    assert read(data, **options) == {"a.jpg": ["cat"]}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "no captions"),
        ("file,caption\n", "no captions"),
        ("a.jpg\nb.jpg\n", "neither a known header"),
        ("file,caption,width\na.jpg,one, two,5\n", "4 cells on line 2"),
        ('file,caption\na.jpg,"x\ny"\nb.jpg,first\nsecond line\n', "1 cell on line 5"),
        ('file,caption\na.jpg,"cut sho', "quote on line 2"),
        ("file,caption\na.jpg,one\n,two\n", "no image on line 3"),
        ('{"file": "a.jpg", "text": "x"}\n{"file": "b.jpg", "te', "JSON at line 2"),
        ('// mine\n{"file": "a.jpg", "text": "x"}', "JSON at line 1"),
        ('{"file": "a.jpg", "text": {"en": "x"}}', "not text"),
        ('{"file": "a.jpg", "text": "x"}\n{"text": "y"}', "no image in record 2"),
        (json.dumps({**COCO, "annotations": [{"image_id": 0, "bbox": []}]}), r"captions_\*"),
        (json.dumps({**COCO, "images": [{"id": 0}]}), "COCO's layout"),
        (json.dumps({**COCO, "images": [{"id": 0, "file_name": n} for n in NAMES]}), "one id"),
        (parquet(file=["a.jpg"], text=["x"])[:-20], "damaged Parquet"),
        ("[" * 100_000, "levels deep"),
        ('{"file": "a.jpg", "text": ' + "1" * 5000 + "}", "thousands of digits"),
        (b"PK\3\4 and so on", "spreadsheet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_faulty_file_gets_its_cause(data, cause):
    with pytest.raises(CaptionError, match=cause):
        read(data)


def test_a_given_encoding_is_obeyed_though_the_bytes_are_valid_utf8():
    data = "一只小猫".encode("gbk")
    assert read_sidecar(data, IngestOptions(encoding="gbk")) == ["一只小猫"]
    assert read(b"a.jpg\t" + data, encoding="gbk") == {"a.jpg": ["一只小猫"]}
    assert read("a.jpg\tcafé".encode("utf-8-sig"), encoding="gbk") == {"a.jpg": ["café"]}


@pytest.mark.parametrize("name", ["a.jpg", "a"])
def test_a_mapping_may_hold_an_object_for_each_image(name):
    data = json.dumps({name: {"caption": "a cat", "tags": "cat"}, "b": {"tags": "dog"}})
    assert read(data) == {name: ["a cat"], "b": []}
    assert read(data, caption_column="tags") == {name: ["cat"], "b": ["dog"]}
    with pytest.raises(CaptionError, match="its columns are 'blip'"):
        read(json.dumps({name: {"blip": "a cat"}}))


def test_what_is_past_a_limit_is_refused(monkeypatch):
    monkeypatch.setattr("pipeline.tools.ingest.columns.MAX_TEXT_BYTES", 1000)
    monkeypatch.setattr("pipeline.tools.ingest.columns.MAX_FILE_BYTES", 10_000)
    assert read("a.jpg\t" + "é" * 500) == {"a.jpg": ["é" * 500]}
    with pytest.raises(CaptionError, match=r"in a caption of a\.jpg, and the limit is 1 kB"):
        read("a.jpg\t" + "é" * 501)
    for data in (
        "a.jpg\tcat\n" * 1001,
        parquet(file=["a.jpg"] * 20, text=["x" * 1000] * 20),
        parquet(file=["a.jpg"], text=["x" * 20_000]),
    ):
        with pytest.raises(CaptionError, match="over 10 kB of captions"):
            read(data)
    with_images = parquet(image=[{"path": "a.jpg", "bytes": bytes(20_000)}], text=["cat"])
    assert read(with_images) == {"a.jpg": ["cat"]}


def test_a_text_file_is_one_caption_unless_each_line_is():
    data = "one\r\n\r\ntwo\u2028three\r\n".encode("utf-16")
    assert read_sidecar(data, IngestOptions()) == ["one\n\ntwo\u2028three"]
    assert read_sidecar(data, IngestOptions(caption_per_line=True)) == ["one", "two\u2028three"]
