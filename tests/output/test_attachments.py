from pipeline.output.attachments import Attachment, attached
from pipeline.output.layout import Output
from pipeline.output.writer import OutputWriter


def test_a_node_without_the_drivers_file_fetches_it_from_the_output(tmp_path, own_cache):
    output, index = Output.at(str(tmp_path / "out")), tmp_path / "index"
    index.write_bytes(b"the driver's")
    attachment = Attachment.of(index, "digest", output)
    with attached([attachment], OutputWriter(output, lambda: None)):
        assert attachment.fetch() == index
        index.write_bytes(b"another file of that name")
        assert attachment.fetch().read_bytes() == b"the driver's"
    assert output.storage.list(output.url) == {}
