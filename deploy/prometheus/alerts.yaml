# For a scrape job named `berth`, as in docs/monitoring.md. docs/runbook.md says what to do.
groups:
  - name: berth
    rules:
      - alert: BerthNoLeader
        expr: max by (job) (berth_server_is_leader) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "No berth server leads, so no job can be submitted or started."
      - alert: BerthServerDown
        expr: up{job="berth"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The berth server at {{ $labels.instance }} does not answer."
      - alert: BerthAllServersDown
        expr: max by (job) (up{job="berth"}) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "No berth server answers."
      - alert: BerthServerCutOff
        expr: berth_server_has_leader == 0 and on (job) max by (job) (berth_server_is_leader) == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The berth server at {{ $labels.instance }} cannot reach the leader."
      - alert: BerthServerCannotWrite
        expr: berth_server_in_trouble == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The berth server at {{ $labels.instance }} cannot write; `berth status` says why."
      - alert: BerthServerBehind
        expr: berth_raft_applied_index < on (job) group_left max by (job) (berth_raft_applied_index offset 2m)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The berth server at {{ $labels.instance }} is over two minutes behind the others."
      - alert: BerthFrequentElections
        expr: max by (job) (delta(berth_raft_term[15m])) > 5
        labels: { severity: warning }
        annotations:
          summary: "berth keeps electing leaders; `berth doctor` checks disks and the network."
      - alert: BerthSlowSubmissions
        expr: histogram_quantile(0.99, sum by (job, le) (rate(berth_submission_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One submission in a hundred takes over a second."
      - alert: BerthSlowCommits
        expr: histogram_quantile(0.99, sum by (job, le) (rate(berth_commit_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "berth's log commits slowly; `berth doctor` checks disks and the network."
      - alert: BerthSlowPasses
        expr: histogram_quantile(0.99, sum by (job, le) (rate(berth_pass_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One scheduling pass in a hundred takes over a second; a smaller `queue.depth` shortens them."
      - alert: BerthSlowStarts
        expr: histogram_quantile(0.99, sum by (job, le) (rate(berth_start_seconds_bucket[5m]))) > 2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Free resources wait over two seconds for one job in a hundred."
      - alert: BerthSlowTakeover
        expr: sum by (job) (increase(berth_takeover_seconds_sum[15m])) > 5
        labels: { severity: warning }
        annotations:
          summary: "Takeovers took over five seconds of the last quarter of an hour."
      - alert: BerthCertificateExpires
        expr: berth_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The berth server at {{ $labels.instance }} has not renewed its certificate; its log says why."
      # These two go by the leader, since a server that is cut off keeps its old counts.
      - alert: BerthNodesDown
        expr: max by (job) (berth_nodes{state="down"} and on (job, instance) berth_server_is_leader == 1) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes are down; see `berth node list`."
      - alert: BerthSsdQuarantined
        expr: max by (job) (berth_quarantined_shares and on (job, instance) berth_server_is_leader == 1) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} shares of SSD are in quarantine; see `berth quarantine list`."
      - alert: BerthUpgradePending
        expr: max by (job) (berth_server_newest_format_version) > max by (job) (berth_format_version)
        for: 7d
        labels: { severity: warning }
        annotations:
          summary: "A newer berth has run for a week without `berth cluster upgrade`."
