"""BERT, ESM-2 and DPR."""
