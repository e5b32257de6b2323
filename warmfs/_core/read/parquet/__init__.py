"""Reading Parquet, whose readers take the same few columns from one row group after another.

Those reads are small, far apart and unevenly spaced. Whole blocks or a stream's read-ahead would
fetch the columns in between, so they are fetched exactly, and the footer says which come next.
"""
