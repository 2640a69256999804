"""The page on recovery from sequences that are selected to fold, or that share ancestors."""
