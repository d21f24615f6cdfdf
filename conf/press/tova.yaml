scorer: TOVA
