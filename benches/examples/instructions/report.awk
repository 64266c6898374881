# Reads the budgets and then callgrind's profiles, prints each count beside its budget, and fails if one is too high.
BEGIN { BURST = 32; SLACK = 1.04 }

FILENAME ~ /budgets$/ {
    if (!/^#/) { names[++count] = $1; budget[$1] = $2 }
    next
}

# A call takes three lines: the callee, how often it was called, and what those calls cost in all.
/^cfn=.*counted_[a-z_]+$/ {
    name = $0; sub(/.*counted_/, "", name)
    getline; calls[name] += substr($1, length("calls=") + 1)
    getline; cost[name] += $2
}

END {
    for (at = 1; at <= count; at++) {
        name = names[at]
        if (!(name in calls)) {
            if (only == "") { print name " was not counted"; failed = 1 }
            continue
        }
        each = cost[name] / calls[name] / BURST
        note = each > budget[name] * SLACK + 1 ? "  OVER BUDGET" : each * SLACK + 1 < budget[name] ? "  lower the budget" : ""
        printf "%-20s %4.0f  (budget %d)%s\n", name, each, budget[name], note
        failed += note ~ /OVER/
        counted++
    }
    exit failed || !counted
}
