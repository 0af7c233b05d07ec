"""hexp's own experiments, which compare HE-fast with exact answers, known rationales and other libraries."""
