# Each cluster is one scrape job, whose name starts with "zerod".
groups:
  - name: zerod-daemons
    rules:
      - alert: ZerodDown
        expr: up{job=~"zerod.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."
      # Discovery forgets a pod that is gone, so that ZerodDown never fires.
      - alert: ZerodNoCoordinator
        expr: count by (job) (last_over_time(zerod_cluster_daemons[1h])) unless count by (job) (zerod_cluster_daemons)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no coordinator, so all its jobs wait."
      - alert: ZerodNotReady
        expr: zerod_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not reach its coordinator."
      - alert: ZerodGpuFailed
        expr: zerod_failed_gpus > 0
        labels: {severity: warning}
        annotations:
          summary: "A GPU of {{ $labels.instance }} has failed, and gets no jobs. Read its log, and restart it."
      - alert: ZerodRefusesCallers
        expr: rate(zerod_refused_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing callers: {{ $labels.reason }}. Read its log."
      - alert: ZerodCertificateExpires
        expr: zerod_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A certificate in the --{{ $labels.file }} of {{ $labels.instance }} has under a week left. Renew it, and send SIGHUP."

  - name: zerod-jobs
    rules:
      - alert: ZerodJobHalted
        expr: max by (job, job_name) (zerod_job_info{phase=~"lost|suspended"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} waits for a daemon, or has lost its state. See zeroctl status."
      - alert: ZerodStepStuck
        expr: zerod_job_waiting_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has waited for 10 minutes. zeroctl status says for whom."
      - alert: ZerodStepsWasted
        expr: |
          sum by (job, job_name, outcome) (rate(zerod_job_attempts_total{outcome!="applied"}[15m]))
            / on (job, job_name) group_left
          sum by (job, job_name) (rate(zerod_job_attempts_total[15m])) > 0.1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the attempts of {{ $labels.job_name }} are {{ $labels.outcome }}."
      - alert: ZerodStraggler
        expr: |
          sum by (job, job_name) (rate(zerod_job_step_seconds_total{phase="straggle"}[15m]))
            /
          sum by (job, job_name) (rate(zerod_job_step_seconds_total[15m])) > 0.3
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} waits over 30% of its time for a trainer. zeroctl status names it."
      - alert: ZerodRecordFault
        expr: zerod_cluster_record_faults > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job's record is damaged or out of date. zeroctl status has the cause."
      - alert: ZerodSaveFailed
        expr: zerod_job_last_save_failed == 1
        labels: {severity: warning}
        annotations:
          summary: "The last save of {{ $labels.job_name }} failed. zeroctl status has the cause."
      - alert: ZerodCheckpointOld
        expr: zerod_job_checkpoint_age_seconds > 6 * 3600 and changes(zerod_job_step[1h]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} trains, and has no checkpoint of the last 6 hours."
      - alert: ZerodCopiesMissing
        expr: zerod_job_copies < zerod_job_replicas
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has fewer copies than it should. Add a daemon, or memory."
      - alert: ZerodCopiesDiffer
        expr: increase(zerod_job_checksum_mismatches_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Copies of {{ $labels.job_name }} differ. The coordinator's log names the chunk."
