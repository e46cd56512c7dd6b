"""Packing Arrow tables, for Hugging Face datasets, Ray and Parquet files alike."""
