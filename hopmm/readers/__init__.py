"""Readers that turn each data format into the same `Record`s. Nothing here imports torch."""

from hopmm.readers.formats import FORMATS, RecordFile, read_records
from hopmm.readers.record import Problem, Record

__all__ = ['FORMATS', 'Problem', 'Record', 'RecordFile', 'read_records']
