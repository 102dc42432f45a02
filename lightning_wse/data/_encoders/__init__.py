"""The data processors of BERT, ESM-2 and DPR."""
