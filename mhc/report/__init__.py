"""`mhc report`: one page that compares runs."""
