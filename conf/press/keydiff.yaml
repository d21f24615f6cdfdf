scorer: KeyDiff
