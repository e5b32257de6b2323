"""The kinds of name that a store may be unable to hold, for the conformance suite."""

NO_DOUBLED_SLASH = "no-doubled-slash"
NO_FILE_BESIDE_DIRECTORY = "no-file-beside-directory"
NO_BACKSLASH = "no-backslash"
LIMITS = (NO_DOUBLED_SLASH, NO_FILE_BESIDE_DIRECTORY, NO_BACKSLASH)
