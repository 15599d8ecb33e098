openapi: 3.1.0
info:
  title: Shardwright
  description: >-
    OpenAI's completions with vLLM's extra parameters, and the routes of Text Generation Inference. Null is the same as
    leaving a parameter out. A parameter that is not listed is refused by name, unless it cannot change the output.
security: [{}, {apiKey: []}]
paths:
  /v1/completions:
    post:
      summary: Continue one prompt or several
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/CompletionRequest'}}}}
      responses: &completion
        '200':
          description: The reply. With `stream`, events that each hold a part of it, and then `[DONE]`.
          content:
            application/json: {schema: {$ref: '#/components/schemas/Completion'}}
            text/event-stream: {schema: {type: string}}
        default: {$ref: '#/components/responses/Error'}
  /v1/chat/completions:
    post:
      summary: Answer a conversation
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/ChatRequest'}}}}
      responses: *completion
  /v1/models:
    get:
      summary: List the served names
      responses:
        '200':
          description: One entry for each name.
          content:
            application/json:
              schema:
                type: object
                required: [object, data]
                properties: {object: {const: list}, data: {type: array, items: {$ref: '#/components/schemas/Model'}}}
  /v1/models/{name}:
    get:
      summary: Describe one served name
      parameters: [{name: name, in: path, required: true, schema: {type: string}}]
      responses:
        '200': {description: The model., content: {application/json: {schema: {$ref: '#/components/schemas/Model'}}}}
        default: {$ref: '#/components/responses/Error'}
  /generate:
    post:
      summary: Continue a prompt, as TGI does
      requestBody: &generate
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/GenerateRequest'}}}
      responses:
        '200': {description: The reply., content: {application/json: {schema: {$ref: '#/components/schemas/Generated'}}}}
        default: {$ref: '#/components/responses/TgiError'}
  /generate_stream:
    post:
      summary: The same, a token at a time
      requestBody: *generate
      responses:
        '200':
          description: An event for each token. The last has `generated_text`, and `details` if they were asked for.
          content: {text/event-stream: {schema: {type: string}}}
        default: {$ref: '#/components/responses/TgiError'}
  /:
    post:
      summary: Either of TGI's routes, as the body's `stream` says
      requestBody: *generate
      responses:
        '200':
          description: A list of one reply, or its events.
          content:
            application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Generated'}}}
            text/event-stream: {schema: {type: string}}
        default: {$ref: '#/components/responses/TgiError'}
  /tokenize:
    post:
      summary: Turn a prompt or a conversation into tokens
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/TokenizeRequest'}}}}
      responses:
        '200':
          description: vLLM's answer, or TGI's for a body with `inputs`.
          content:
            application/json:
              schema:
                oneOf:
                  - type: object
                    required: [count, max_model_len, tokens]
                    properties:
                      count: {type: integer}
                      max_model_len: {type: integer}
                      tokens: {$ref: '#/components/schemas/TokenIds'}
                      token_strs: {type: [array, 'null'], items: {type: string}}
                  - type: array
                    items:
                      type: object
                      properties: {id: {type: integer}, text: {type: string}, start: {type: integer}, stop: {type: integer}}
        default: {$ref: '#/components/responses/Error'}
  /detokenize:
    post:
      summary: Turn tokens into text
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [tokens]
              properties: {model: {type: string}, tokens: {$ref: '#/components/schemas/TokenIds'}}
      responses:
        '200':
          description: The text, special tokens included.
          content: {application/json: {schema: {type: object, required: [prompt], properties: {prompt: {type: string}}}}}
        default: {$ref: '#/components/responses/Error'}
  /info:
    get:
      summary: The plan, the measured memory and the warmup's checks
      responses: &object
        '200': {description: A JSON object., content: {application/json: {schema: {type: object}}}}
  /openapi.json:
    get: {summary: This document, responses: *object}
  /readyz: &ready
    get:
      summary: Whether the server takes requests
      security: []
      responses:
        '200': {description: 'Ready, with the `collectiveMode` if the model is sharded.'}
        '503': {description: 'Not ready, with the phase and its progress.'}
  /health: *ready
  /livez:
    get: {summary: Whether the process answers, security: [], responses: *object}
  /metrics:
    get:
      summary: Metrics for Prometheus
      security: []
      responses: {'200': {description: The text format., content: {text/plain: {schema: {type: string}}}}}
components:
  securitySchemes:
    apiKey: {type: http, scheme: bearer, description: Needed if the server has SHARDWRIGHT_API_KEY.}
  responses:
    Error:
      description: A refusal or a failure. 429 and 503 come with Retry-After.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error:
                type: object
                required: [message, type, param, code]
                properties:
                  message: {type: string}
                  type: {enum: [invalid_request_error, rate_limit_error, server_error]}
                  param: {type: [string, 'null']}
                  code: {type: [string, 'null']}
    TgiError:
      description: A refusal or a failure. A bad parameter gets 422.
      content:
        application/json:
          schema:
            type: object
            required: [error, error_type]
            properties: {error: {type: string}, error_type: {enum: [validation, overloaded, generation]}}
  schemas:
    TokenIds: {type: array, items: {type: integer, minimum: 0}}
    Stop: {type: [string, array], items: {type: string}, maxItems: 64, description: Each has up to 1024 bytes.}
    Format:
      type: object
      required: [type]
      properties:
        type: {enum: [text, json_object, json_schema, json, regex]}
        json_schema: {type: object, required: [schema], properties: {schema: {type: object}}}
        value: {type: [object, string], description: 'The schema or the regex, where TGI has it.'}
    Common:
      type: object
      properties:
        model: {type: string}
        max_tokens: {type: integer, minimum: 0, description: 'By default 16, and for chat the rest of the context. 0 needs `echo`.'}
        max_completion_tokens: {type: integer, minimum: 0, description: Takes the place of `max_tokens`.}
        min_tokens: {type: integer, minimum: 0}
        'n': {type: integer, minimum: 1, maximum: 128, default: 1}
        best_of: {type: integer, minimum: 1, maximum: 128, description: 'Samples to draw, of which the likeliest `n` are returned.'}
        seed: {type: integer}
        temperature: {type: number, minimum: 0, maximum: 2, default: 1}
        top_p: {type: number, minimum: 0, maximum: 1, default: 1}
        top_k: {type: integer, minimum: -1, description: 'Up to 1024. 0, -1 and the size of the vocabulary set no limit.'}
        min_p: {type: number, minimum: 0, maximum: 1, default: 0}
        presence_penalty: {type: number, minimum: -2, maximum: 2, default: 0}
        frequency_penalty: {type: number, minimum: -2, maximum: 2, default: 0}
        repetition_penalty: {type: number, minimum: 0.01, maximum: 100, default: 1}
        logit_bias: {type: object, maxProperties: 4096, additionalProperties: {type: number, minimum: -100, maximum: 100}}
        no_repeat_ngram_size: {type: integer, minimum: 0, maximum: 256}
        use_beam_search: {type: boolean, description: 'With `best_of` beams, or else `n`.'}
        num_beams: {type: integer, minimum: 1, maximum: 64}
        length_penalty: {type: number, minimum: -5, maximum: 5, default: 1}
        early_stopping: {enum: [true, false, never], default: false}
        stop: {$ref: '#/components/schemas/Stop'}
        stop_token_ids: {$ref: '#/components/schemas/TokenIds'}
        include_stop_str_in_output: {type: boolean}
        ignore_eos: {type: boolean}
        response_format: {$ref: '#/components/schemas/Format'}
        structured_outputs:
          type: object
          properties: {json: {type: [object, string]}, regex: {type: string}, choice: {type: array, items: {type: string}}}
        guided_json: {type: [object, string]}
        guided_regex: {type: string}
        guided_choice: {type: array, items: {type: string}}
        stream: {type: boolean}
        stream_options: {type: object, properties: {include_usage: {type: boolean}, continuous_usage_stats: {type: boolean}}}
        add_special_tokens: {type: boolean, description: 'By default true, and for chat false.'}
        skip_special_tokens: {type: boolean, default: true}
        truncate_prompt_tokens: {type: integer, minimum: 1, description: Keeps the end of the prompt.}
        return_token_ids: {type: boolean}
        cache_salt: {type: string, maxLength: 4096, description: Requests share cached prefixes only if their salts are equal.}
    CompletionRequest:
      allOf: [{$ref: '#/components/schemas/Common'}]
      required: [prompt]
      properties:
        prompt:
          anyOf:
            - {type: string}
            - {$ref: '#/components/schemas/TokenIds'}
            - {type: array, items: {anyOf: [{type: string}, {$ref: '#/components/schemas/TokenIds'}]}}
        echo: {type: boolean}
        logprobs: {type: integer, minimum: 0, maximum: 20, description: 'With `echo`, the prompt has them too.'}
    Conversation:
      type: object
      properties:
        messages:
          type: array
          minItems: 1
          items:
            type: object
            required: [role]
            properties:
              role: {type: string}
              content:
                type: [string, array, 'null']
                items: {type: object, properties: {type: {enum: [text, refusal]}, text: {type: string}}}
              tool_calls: {type: array, items: {$ref: '#/components/schemas/ToolCall'}}
              tool_call_id: {type: string}
        tools:
          type: array
          maxItems: 512
          items:
            type: object
            required: [type, function]
            properties:
              type: {const: function}
              function:
                type: object
                required: [name]
                properties: {name: {type: string}, description: {type: string}, parameters: {type: object}}
        chat_template_kwargs: {type: object}
        add_generation_prompt: {type: boolean, default: true}
        continue_final_message: {type: boolean}
    ChatRequest:
      allOf: [{$ref: '#/components/schemas/Common'}, {$ref: '#/components/schemas/Conversation'}]
      required: [messages]
      properties:
        logprobs: {type: boolean}
        top_logprobs: {type: integer, minimum: 0, maximum: 20}
        tool_choice:
          oneOf:
            - {enum: [none, auto, required]}
            - {type: object, properties: {function: {type: object, required: [name], properties: {name: {type: string}}}}}
        parallel_tool_calls: {type: boolean, default: true}
    TokenizeRequest:
      description: Has `prompt`, `messages` or `inputs`.
      allOf: [{$ref: '#/components/schemas/Conversation'}]
      properties:
        model: {type: string}
        prompt: {type: string}
        inputs: {type: string}
        add_special_tokens: {type: boolean}
        return_token_strs: {type: boolean}
    ToolCall:
      type: object
      required: [function]
      properties:
        id: {type: string}
        type: {const: function}
        function: {type: object, properties: {name: {type: string}, arguments: {type: string}}}
    Completion:
      type: object
      required: [id, object, created, model, choices, usage]
      properties:
        id: {type: string}
        object: {enum: [text_completion, chat.completion]}
        created: {type: integer}
        model: {type: string}
        choices:
          type: array
          items:
            type: object
            required: [index, logprobs, finish_reason]
            properties:
              index: {type: integer}
              text: {type: string}
              message:
                type: object
                required: [role, content]
                properties:
                  role: {const: assistant}
                  content: {type: [string, 'null']}
                  tool_calls: {type: array, items: {$ref: '#/components/schemas/ToolCall'}}
              logprobs: {type: [object, 'null']}
              finish_reason: {enum: [stop, length, tool_calls]}
              token_ids: {$ref: '#/components/schemas/TokenIds'}
              prompt_token_ids: {$ref: '#/components/schemas/TokenIds'}
        usage:
          type: object
          required: [prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details]
          properties:
            prompt_tokens: {type: integer}
            completion_tokens: {type: integer}
            total_tokens: {type: integer}
            prompt_tokens_details: {type: object, properties: {cached_tokens: {type: integer}}}
    Model:
      type: object
      required: [id, object, created, owned_by]
      properties:
        id: {type: string}
        object: {const: model}
        created: {type: integer}
        owned_by: {type: string}
        max_model_len: {type: [integer, 'null']}
    GenerateRequest:
      type: object
      required: [inputs]
      properties:
        inputs: {type: string}
        parameters: {$ref: '#/components/schemas/GenerateParameters'}
        stream: {type: boolean}
    GenerateParameters:
      type: object
      properties:
        max_new_tokens: {type: integer, minimum: 1, description: By default the rest of the context.}
        do_sample: {type: boolean, description: 'Implied by `temperature`, `top_p` or `top_k`.'}
        temperature: {type: number, minimum: 0, maximum: 100}
        top_p: {type: number, minimum: 0, maximum: 1}
        top_k: {type: integer, minimum: -1}
        repetition_penalty: {type: number, minimum: 0.01, maximum: 100}
        frequency_penalty: {type: number, minimum: -2, maximum: 2}
        seed: {type: integer}
        best_of: {type: integer, minimum: 1, maximum: 128}
        stop: {$ref: '#/components/schemas/Stop'}
        grammar: {$ref: '#/components/schemas/Format'}
        truncate: {type: integer, minimum: 1}
        return_full_text: {type: boolean}
        details: {type: boolean}
        decoder_input_details: {type: boolean}
        top_n_tokens: {type: integer, minimum: 0, maximum: 20}
    Generated:
      type: object
      required: [generated_text]
      properties:
        generated_text: {type: string}
        details:
          type: object
          required: [finish_reason, generated_tokens, seed, prefill, tokens]
          properties:
            finish_reason: {enum: [length, eos_token, stop_sequence]}
            generated_tokens: {type: integer}
            seed: {type: [integer, 'null']}
            prefill: &tokens
              type: array
              items:
                type: object
                required: [id, text, logprob]
                properties: {id: {type: integer}, text: {type: string}, logprob: {type: [number, 'null']}, special: {type: boolean}}
            tokens: *tokens
            top_tokens: {type: array, items: *tokens}
            best_of_sequences: {type: array, items: {type: object}}
