from pipeline.storage.files import HashingReader as HashingReader
