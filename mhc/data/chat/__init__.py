"""Chat data: records -> conversations -> a template's text -> tokens and targets -> packed rows."""
