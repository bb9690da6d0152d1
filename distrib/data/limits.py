"""The largest input that is accepted, and the pieces in which it is read."""

MAX_ID_BYTES = 1024
MAX_LINE_CHARACTERS = 1 << 20
MAX_COLUMNS = 4096
# Of users, and of items: codes are int32.
MAX_IDS = 2**31 - 1
# Each read from S3 is a request.
READ_BYTES = 1 << 24
