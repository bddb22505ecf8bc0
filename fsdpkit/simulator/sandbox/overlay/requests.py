"""What `assist` asks of the keeper: one message of an intent, a space and a path. The keeper hangs up when done."""

SOCKET_FILE = "keeper"
LONGEST_REQUEST = 8192
CHANGE, TRUNCATE, REMOVE = "change", "truncate", "remove"  # what the script is about to do to the path
