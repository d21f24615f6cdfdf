"""From stored rows to means, intervals and paired differences."""
