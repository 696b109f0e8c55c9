"""CSV, TSV and whitespace tables: the fallback for a text file that no other reader matches."""

from jaxlin.data.readers import tables
from jaxlin.data.tables import delimited

READER = tables.create_reader(lambda *_: True, delimited.read_table_chunks)
