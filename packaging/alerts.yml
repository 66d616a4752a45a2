# Prometheus rules for smtp-pacer. They expect the scrape job to be named smtp-pacer.
groups:
  - name: smtp-pacer
    rules:
      - alert: SmtpPacerDown
        expr: up{job="smtp-pacer"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The relay on {{ $labels.instance }} is not responding."

      - alert: SmtpPacerRefusingMail
        expr: smtp_pacer_accepting == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot store mail, and is refusing new messages."

      - alert: SmtpPacerUpstreamFailing
        expr: smtp_pacer_upstream_state{state=~"unreachable|refused"} == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.upstream }} is {{ $labels.state }}. Mail stays queued; run `smtp-pacer status` for the reason."

      - alert: SmtpPacerNothingGetsThrough
        expr: smtp_pacer_problems{kind=~"outage|refusal|failing"} > 0
        labels: { severity: critical }
        annotations:
          summary: "Mail on {{ $labels.instance }} is not being delivered ({{ $labels.kind }}); run `smtp-pacer status` for the reason."

      - alert: SmtpPacerThrottled
        expr: smtp_pacer_problems{kind="throttle"} > 0
        labels: { severity: warning }
        annotations:
          summary: "A provider has throttled {{ $labels.instance }} for at least alert_after."

      - alert: SmtpPacerQuotaSpent
        expr: smtp_pacer_problems{kind="quota"} > 0
        labels: { severity: critical }
        annotations:
          summary: "Urgent mail on {{ $labels.instance }} is blocked by an exhausted limit with a window of an hour or more."

      - alert: SmtpPacerFlood
        expr: smtp_pacer_problems{kind="flood"} > 0
        labels: { severity: warning }
        annotations:
          summary: "Mail for one address is accumulating on {{ $labels.instance }}; `smtp-pacer status` shows the command that deletes it."

      - alert: SmtpPacerMailStuck
        expr: smtp_pacer_problems{kind="stuck"} > 0
        labels: { severity: warning }
        annotations:
          summary: "Mail on {{ $labels.instance }} has waited longer than stuck_after."

      - alert: SmtpPacerDiskLow
        expr: smtp_pacer_problems{kind="disk"} > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The spool's disk on {{ $labels.instance }} is nearly full, or failing."

      - alert: SmtpPacerSpoolDamaged
        expr: smtp_pacer_problems{kind="damage"} > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} quarantined corrupt data in the spool's damaged directory."

      - alert: SmtpPacerMailFailed
        expr: smtp_pacer_failed_messages > min_over_time(smtp_pacer_failed_messages[1h])
        labels: { severity: warning }
        annotations:
          summary: "Mail failed on {{ $labels.instance }} in the last hour; see `smtp-pacer queue show --failed`."

      - alert: SmtpPacerReloadFailed
        expr: smtp_pacer_problems{kind="reload"} > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} failed to reload, and is running with its previous configuration."

      - alert: SmtpPacerDropFolderStuck
        expr: smtp_pacer_problems{kind="drop"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Mail in the drop directory on {{ $labels.instance }} cannot be imported."

      - alert: SmtpPacerHistoryFailing
        expr: smtp_pacer_problems{kind="history"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The history on {{ $labels.instance }} is not being recorded. Mail is still sent."

      - alert: SmtpPacerWebhookFailing
        expr: smtp_pacer_problems{kind="webhook"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot deliver events to its webhook. Mail is still sent."

      - alert: SmtpPacerRedisUnavailable
        expr: smtp_pacer_problems{kind="redis"} > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis, and is limited to its share of the quota."
