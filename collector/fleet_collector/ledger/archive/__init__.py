"""Old days in Parquet files. docs/archive.md describes the layout, and the order of the steps."""
