import pytest

from draftwood.evals.load.trace import read_trace
from draftwood.spec.errors import UserError

FILES = {
    "dates": b"TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-01 23:59:59.000,1200,7\n2024-03-02 00:00:00.5,3e1,9\n",
    "spreadsheet": "Traffic\r\n\r\nTime;Prompt tokens;Output tokens;\r\n1,0;1 200;7;\r\n;;;\r\n2,5;30,0;9;".encode(
        "utf-16"
    ),
    "unsorted": b'\xef\xbb\xbfoutput_length,timestamp_ms,model,input_length\r9,1500,m,30\r7,0,m,"1,200"\r',
}


@pytest.mark.parametrize("name", FILES)
def test_traces_are_read_as_people_save_them(name, tmp_path):
    (path := tmp_path / "trace.csv").write_bytes(FILES[name])
    assert read_trace(path) == [(0, 1200, 7), (1.5, 30, 9)]


@pytest.mark.parametrize("row", ["01/02/2024 10:00,5,5", "nan,5,5", "1,-5,5", "1,1.200,5", "1,5", "1,1,200,5", "1,,5"])
def test_a_bad_or_ambiguous_row_is_refused_with_its_line(row, tmp_path):
    (path := tmp_path / "trace.csv").write_text(f"timestamp,prompt_tokens,output_tokens\n0,5,5\n{row}\n")
    with pytest.raises(UserError, match="line 3"):
        read_trace(path)
