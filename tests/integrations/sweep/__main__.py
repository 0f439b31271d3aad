"""`python -m integrations.sweep`, in tests/, examines every family and writes docs/families.md."""

import sys

import transformers

from integrations.sweep import building, examining, table

transformers.logging.set_verbosity_error()
findings = []
for family in building.FAMILIES:
    findings.append(examining.examine(family))
    print(family, *findings[-1].faults, sep="\n  ", flush=True)
if wrong := [finding.family for finding in findings if finding.faults]:
    sys.exit(f"The page is not written, since these families are wrong: {', '.join(wrong)}")
table.PAGE.write_text(table.page(findings))
