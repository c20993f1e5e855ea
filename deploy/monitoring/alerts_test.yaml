# For `promtool test rules`. Each alert has a series that sets it off, and one that must not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="zerod",instance="dead"}', values: 0x40}
      - {series: 'up{job="zerod",instance="restarted"}', values: 1x27 0 0 0}
      - {series: 'up{job="other",instance="dead"}', values: 0x40}
      - {series: 'zerod_cluster_daemons{job="zerod-gone",instance="a"}', values: 2x10 stale}
      - {series: 'zerod_cluster_daemons{job="zerod-moved",instance="a"}', values: 2x10 stale}
      - {series: 'zerod_cluster_daemons{job="zerod-moved",instance="b"}', values: _x12 2x30}
      - {series: 'zerod_ready{instance="cut-off"}', values: 0x40}
      - {series: 'zerod_ready{instance="fine"}', values: 1x40}
      - {series: 'zerod_failed_gpus{instance="broken"}', values: 0x20 1x19}
      - {series: 'zerod_failed_gpus{instance="restarted"}', values: 1x20 0x19}
      - {series: 'zerod_refused_total{instance="often",reason="token"}', values: 0+1x40}
      - {series: 'zerod_refused_total{instance="once",reason="token"}', values: 0x27 1x12}
      - {series: 'zerod_certificate_expiry_timestamp_seconds{instance="forgotten",file="tls-cert"}', values: 600000x40}
      - {series: 'zerod_certificate_expiry_timestamp_seconds{instance="renewed",file="tls-cert"}', values: 600000x25 9000000x14}
      - {series: 'zerod_job_info{job_name="halted",phase="suspended"}', values: 1x25 stale}
      - {series: 'zerod_job_info{job_name="halted",phase="lost"}', values: _x26 1x14}
      - {series: 'zerod_job_info{job_name="fine",phase="idle"}', values: 1x40}
      - {series: 'zerod_job_waiting_seconds{job_name="stuck"}', values: 0+60x40}
      - {series: 'zerod_job_waiting_seconds{job_name="fine"}', values: 30x40}
      - {series: 'zerod_job_attempts_total{job_name="diverged",outcome="applied"}', values: 0+8x40}
      - {series: 'zerod_job_attempts_total{job_name="diverged",outcome="skipped"}', values: 0+2x40}
      - {series: 'zerod_job_attempts_total{job_name="fine",outcome="applied"}', values: 0+20x40}
      - {series: 'zerod_job_attempts_total{job_name="fine",outcome="void"}', values: 0+1x40}
      - {series: 'zerod_job_step_seconds_total{job_name="slow",phase="compute"}', values: 0+30x40}
      - {series: 'zerod_job_step_seconds_total{job_name="slow",phase="straggle"}', values: 0+30x40}
      - {series: 'zerod_job_step_seconds_total{job_name="fine",phase="compute"}', values: 0+50x40}
      - {series: 'zerod_job_step_seconds_total{job_name="fine",phase="straggle"}', values: 0+10x40}
      - {series: 'zerod_cluster_record_faults{instance="full"}', values: 1x40}
      - {series: 'zerod_cluster_record_faults{instance="mended"}', values: 1x20 0x19}
      - {series: 'zerod_job_last_save_failed{job_name="full"}', values: 1x40}
      - {series: 'zerod_job_last_save_failed{job_name="fine"}', values: 0x40}
      - {series: 'zerod_job_checkpoint_age_seconds{job_name="unsaved"}', values: 30000+60x40}
      - {series: 'zerod_job_step{job_name="unsaved"}', values: 0+1x40}
      - {series: 'zerod_job_checkpoint_age_seconds{job_name="finished"}', values: 30000+60x40}
      - {series: 'zerod_job_step{job_name="finished"}', values: 7x40}
      - {series: 'zerod_job_copies{job_name="exposed"}', values: 1x40}
      - {series: 'zerod_job_replicas{job_name="exposed"}', values: 2x40}
      - {series: 'zerod_job_copies{job_name="rebuilding"}', values: 2x25 1x14}
      - {series: 'zerod_job_replicas{job_name="rebuilding"}', values: 2x40}
      - {series: 'zerod_job_checksum_mismatches_total{job_name="damaged"}', values: 0x20 1x19}
      - {series: 'zerod_job_checksum_mismatches_total{job_name="fine"}', values: 0x40}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {value: 1, labels: '{alertname="ZerodDown",job="zerod",instance="dead"}'}
          - {value: 1, labels: '{alertname="ZerodNoCoordinator",job="zerod-gone"}'}
          - {value: 1, labels: '{alertname="ZerodNotReady",instance="cut-off"}'}
          - {value: 1, labels: '{alertname="ZerodGpuFailed",instance="broken"}'}
          - {value: 1, labels: '{alertname="ZerodRefusesCallers",instance="often",reason="token"}'}
          - {value: 1, labels: '{alertname="ZerodCertificateExpires",instance="forgotten",file="tls-cert"}'}
          - {value: 1, labels: '{alertname="ZerodJobHalted",job_name="halted"}'}
          - {value: 1, labels: '{alertname="ZerodStepStuck",job_name="stuck"}'}
          - {value: 1, labels: '{alertname="ZerodStepsWasted",job_name="diverged",outcome="skipped"}'}
          - {value: 1, labels: '{alertname="ZerodStraggler",job_name="slow"}'}
          - {value: 1, labels: '{alertname="ZerodRecordFault",instance="full"}'}
          - {value: 1, labels: '{alertname="ZerodSaveFailed",job_name="full"}'}
          - {value: 1, labels: '{alertname="ZerodCheckpointOld",job_name="unsaved"}'}
          - {value: 1, labels: '{alertname="ZerodCopiesMissing",job_name="exposed"}'}
          - {value: 1, labels: '{alertname="ZerodCopiesDiffer",job_name="damaged"}'}
