# Cases for `promtool test rules`. A series has one value a minute.
rule_files: [../../charts/shardwright/files/alerts.yaml]
tests:
  - name: a healthy cluster, with models that start, rest at zero and roll out, raises nothing
    interval: 1m
    input_series:
      - {series: 'shardwright_operator_leader{pod="leader"}', values: 1x60}
      - {series: 'shardwright_operator_leader{pod="standby"}', values: 0x60}
      - {series: 'shardwright_operator_reconciles_total{result="error"}', values: 0 1x59}
      - {series: 'shardwright_operator_models{reason="Complete"}', values: 3x60}
      - {series: 'shardwright_operator_models{reason="ScaledToZero"}', values: 1x60}
      - {series: 'shardwright_operator_models{reason="Sleeping"}', values: 1x60}
      - {series: 'shardwright_gateway_responses_total{inference_model="ml/llama",status="200"}', values: 0+99x60}
      - {series: 'shardwright_gateway_responses_total{inference_model="ml/llama",status="503"}', values: 0+1x60}
      - {series: 'shardwright_operator_models{reason="Starting"}', values: 1x60}
      - {series: 'shardwright_operator_models{reason="RollingOut"}', values: 1x60}
      - {series: 'shardwright_operator_models{reason="PodEvicted"}', values: 1x60}
      - {series: shardwright_operator_models_without_nodes, values: 1x5 0x55}
      - {series: 'up{namespace="ml",model="new",pod="new"}', values: 1x60}
      - {series: 'shardwright_ready{namespace="ml",model="new",pod="new"}', values: 0x60}
      - {series: 'up{namespace="ml",model="zero",pod="zero"}', values: 1x5 stale}
      - {series: 'shardwright_ready{namespace="ml",model="zero",pod="zero"}', values: 1x5 stale}
      - {series: 'up{namespace="ml",model="llama",pod="a"}', values: 1x60}
      - {series: 'shardwright_ready{namespace="ml",model="llama",pod="a"}', values: 1x60}
      - {series: 'shardwright_ready{namespace="ml",model="llama",pod="b"}', values: 1x60}
      - {series: 'shardwright_ready{namespace="ml",model="llama",pod="c"}', values: 0x60}
      - {series: 'shardwright_requests_waiting{namespace="ml",model="llama",pod="a"}', values: 4x60}
      - {series: 'shardwright_requests_waiting{namespace="ml",model="llama",pod="b"}', values: 0x60}
      - {series: 'shardwright_http_responses_total{namespace="ml",model="llama",status="200"}', values: 0+100x60}
      - {series: 'shardwright_http_responses_total{namespace="ml",model="llama",status="400"}', values: 0+50x60}
      - {series: 'shardwright_http_responses_total{namespace="ml",model="llama",status="429"}', values: 0+1x60}
      - {series: 'shardwright_http_responses_total{namespace="ml",model="llama",status="503"}', values: 0+1x60}
      - {series: 'shardwright_preemptions_total{namespace="ml",model="llama"}', values: 0 2x59}
      - {series: 'shardwright_collective_info{namespace="ml",model="llama",pod="a",mode="nccl"}', values: 1x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: the operator's faults
    interval: 1m
    input_series:
      - {series: 'shardwright_operator_leader{pod="standby"}', values: 0x60}
      - {series: 'shardwright_operator_reconciles_total{result="error"}', values: 0+1x60}
      - {series: 'shardwright_operator_models{reason="ReferenceNotFound"}', values: 1x60}
      - {series: 'shardwright_operator_models{reason="OfALaterRelease"}', values: 2x60}
      - {series: 'shardwright_operator_models{reason="RolledBack"}', values: 1x60}
      - {series: 'shardwright_operator_models{reason="WaitingForGpus"}', values: 1x60}
      - {series: shardwright_operator_models_without_nodes, values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="ShardwrightModelRolledBack"}', value: 1}
      - expr: count by (alertname, reason) (ALERTS{alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="ShardwrightOperatorDown"}', value: 1}
          - {labels: '{alertname="ShardwrightReconcileErrors"}', value: 1}
          - {labels: '{alertname="ShardwrightModelFailing",reason="ReferenceNotFound"}', value: 1}
          - {labels: '{alertname="ShardwrightModelFailing",reason="OfALaterRelease"}', value: 1}
          - {labels: '{alertname="ShardwrightModelRolledBack"}', value: 1}
          - {labels: '{alertname="ShardwrightModelPending",reason="WaitingForGpus"}', value: 1}
          - {labels: '{alertname="ShardwrightModelWithoutNodes"}', value: 1}

  - name: the models' faults
    interval: 1m
    input_series:
      - {series: shardwright_operator_leader, values: 1x60}
      - {series: 'up{namespace="ml",model="crashing",pod="a"}', values: 1x5 0x55}
      - {series: 'shardwright_ready{namespace="ml",model="crashing",pod="a"}', values: 1x5 stale}
      - {series: 'shardwright_ready{namespace="other",model="crashing",pod="a"}', values: 1x60}
      - {series: 'shardwright_ready{namespace="ml",model="busy",pod="b"}', values: 1x60}
      - {series: 'shardwright_ready{namespace="ml",model="busy",pod="loading"}', values: 0x60}
      - {series: 'shardwright_requests_waiting{namespace="ml",model="busy",pod="b"}', values: 9x60}
      - {series: 'shardwright_requests_waiting{namespace="ml",model="busy",pod="loading"}', values: 0x60}
      - {series: 'shardwright_ready{namespace="ml",model="busy",pod="worker",node_rank="1"}', values: 1x60}
      - {series: 'shardwright_requests_waiting{namespace="ml",model="busy",pod="worker",node_rank="1"}', values: 0x60}
      - {series: 'shardwright_http_responses_total{namespace="ml",model="busy",status="200"}', values: 0+70x60}
      - {series: 'shardwright_http_responses_total{namespace="ml",model="busy",status="429"}', values: 0+20x60}
      - {series: 'shardwright_http_responses_total{namespace="ml",model="busy",status="500"}', values: 0+10x60}
      - {series: 'shardwright_preemptions_total{namespace="ml",model="busy"}', values: 0+3x60}
      - {series: 'shardwright_collective_info{namespace="ml",model="busy",pod="b",mode="copy"}', values: 1x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: count by (alertname, model) (ALERTS{alertstate="firing",namespace="ml"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ShardwrightModelDown",model="crashing"}', value: 1}
          - {labels: '{alertname="ShardwrightServerErrors",model="busy"}', value: 1}
          - {labels: '{alertname="ShardwrightOverloaded",model="busy"}', value: 1}
          - {labels: '{alertname="ShardwrightRequestsQueued",model="busy"}', value: 1}
          - {labels: '{alertname="ShardwrightKvCacheFull",model="busy"}', value: 1}
          - {labels: '{alertname="ShardwrightSlowCollective",model="busy"}', value: 1}
    alert_rule_test:
      - alertname: ShardwrightServerErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: ml, model: busy, severity: critical}
            exp_annotations: {summary: ml/busy fails 10% of its requests.}

  - name: a model that does not wake
    interval: 1m
    input_series:
      - {series: 'shardwright_gateway_responses_total{inference_model="ml/llama",status="503"}', values: 0+2x60}
    alert_rule_test:
      - {alertname: ShardwrightGatewayErrors, eval_time: 4m, exp_alerts: []}
      - alertname: ShardwrightGatewayErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {inference_model: ml/llama, severity: critical}
            exp_annotations: {summary: The gateway gets no answer for 100% of the requests for ml/llama.}
