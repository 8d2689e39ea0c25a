openapi: 3.1.0
info:
  title: Moesaic
  version: "1"
  description: >-
    The fields that change a reply. Replies have the shapes of OpenAI's and Anthropic's APIs.
    A null counts as absent. docs/api.md has the rest.
security: [{}, {bearer: []}, {apiKey: []}]

x-shared:
  text: &text {type: string}
  switch: &switch {type: boolean}
  object: &object {type: object}
  count: &count {type: integer, minimum: 1}
  ids: &ids {type: array, items: {type: integer, minimum: 0}}
  top: &top {type: integer, minimum: 0, maximum: 20}
  stops: &stops {type: array, maxItems: 32, items: {type: string, maxLength: 256}}
  toolName: &toolName {type: string, pattern: "^[A-Za-z0-9_.:/-]{1,256}$"}
  schema: &schema {$ref: "#/components/schemas/JsonSchema"}
  error: &error {description: An error that names its cause., content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}}
  replies: &replies
    "200":
      description: The reply, or with `stream` its server-sent events.
      content: {application/json: {schema: *object}, text/event-stream: {}}
    default: *error
  answers: &answers
    "200": {description: The answer., content: {application/json: {schema: *object}}}
    default: *error
  sampling: &sampling
    model: *text
    stream: *switch
    temperature: {type: number, minimum: 0, maximum: 100}
    top_k: {type: integer, minimum: -1, maximum: 2147483647}
    top_p: {type: number, minimum: 0, maximum: 1}
    min_p: {type: number, minimum: 0, maximum: 1}
    presence_penalty: {type: number, minimum: -2, maximum: 2}
    frequency_penalty: {type: number, minimum: -2, maximum: 2}
    repetition_penalty: {type: number, minimum: 0.01, maximum: 100}
    logit_bias:
      type: object
      maxProperties: 1024
      propertyNames: {pattern: "^[0-9]{1,9}$"}
      additionalProperties: {type: number, minimum: -100, maximum: 100}
    seed: {type: integer}
    priority: {type: integer, minimum: -2147483648, maximum: 2147483647}
    timeout: {type: number, minimum: 0.001, maximum: 604800}
    cache_salt: *text
  choices: &choices
    <<: *sampling
    n: {type: integer, minimum: 1, maximum: 128}
    max_tokens: {type: integer, minimum: 0}
    min_tokens: {type: integer, minimum: 0}
    stop: {anyOf: [{type: string, maxLength: 256}, *stops]}
    stop_token_ids: {<<: *ids, maxItems: 32}
    ignore_eos: *switch
    include_stop_str_in_output: *switch
    skip_special_tokens: *switch
    prompt_logprobs: *top
    return_token_ids: *switch
    stream_options: {type: object, properties: {include_usage: *switch, continuous_usage_stats: *switch}}
    response_format:
      type: object
      required: [type]
      properties:
        type: {enum: [text, json_object, json_schema]}
        json_schema: {type: object, required: [schema], properties: {name: *text, schema: *schema, strict: *switch}}
    structured_outputs:
      type: object
      maxProperties: 1
      properties: {json: *schema, regex: *text, choice: {type: array, minItems: 1, items: *text}, json_object: *switch}
  function: &function
    name: *toolName
    description: *text
    parameters: *schema
    strict: *switch
  chat: &chat
    messages: {type: array, minItems: 1, items: {$ref: "#/components/schemas/ChatMessage"}}
    tools:
      type: array
      maxItems: 1024
      items:
        type: object
        required: [function]
        properties: {type: {const: function}, function: {type: object, required: [name], properties: *function}}
    tool_choice:
      anyOf:
        - enum: [auto, none, required]
        - {type: object, required: [function], properties: {function: {type: object, required: [name], properties: {name: *toolName}}}}
    parallel_tool_calls: *switch
    reasoning_effort: *text
    chat_template_kwargs: *object
    add_generation_prompt: *switch
    continue_final_message: *switch
  conversation: &conversation
    model: *text
    system: {$ref: "#/components/schemas/Blocks"}
    messages:
      type: array
      minItems: 1
      items:
        type: object
        required: [role, content]
        properties: {role: {enum: [user, assistant]}, content: {$ref: "#/components/schemas/Blocks"}}
    tools:
      type: array
      maxItems: 1024
      items: {type: object, required: [name], properties: {name: *toolName, description: *text, input_schema: *schema, strict: *switch}}
    tool_choice: {type: object, properties: {type: {enum: [auto, none, any, tool]}, name: *toolName, disable_parallel_tool_use: *switch}}
    thinking: {type: object, properties: {type: {enum: [disabled, enabled, adaptive]}}}
    chat_template_kwargs: *object

paths:
  /v1/chat/completions:
    post:
      summary: A reply to messages.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ChatRequest"}}}}
      responses: *replies
  /v1/completions:
    post:
      summary: A continuation of a prompt.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/CompletionRequest"}}}}
      responses: *replies
  /v1/responses:
    post:
      summary: OpenAI's Responses API, without stored state.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ResponseRequest"}}}}
      responses: *replies
  /v1/messages:
    post:
      summary: Anthropic's Messages API.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MessageRequest"}}}}
      responses: *replies
  /v1/messages/count_tokens:
    post:
      summary: The length of such a prompt.
      requestBody: {required: true, content: {application/json: {schema: {type: object, required: [messages], properties: *conversation}}}}
      responses: *answers
  /tokenize:
    post:
      summary: The ids of a text or a chat.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              anyOf:
                - {type: object, required: [prompt], properties: {prompt: *text, add_special_tokens: *switch, return_token_strs: *switch}}
                - {type: object, required: [messages], properties: {<<: *chat, return_token_strs: *switch}}
      responses: *answers
  /detokenize:
    post:
      summary: The text of some ids.
      requestBody: {required: true, content: {application/json: {schema: {type: object, required: [tokens], properties: {tokens: *ids}}}}}
      responses: *answers
  /v1/models:
    get: {summary: The model that is served., responses: *answers}
  /v1/models/{name}:
    get:
      summary: The same, by its name.
      parameters: [{name: name, in: path, required: true, schema: *text}]
      responses: *answers
  /health:
    get:
      summary: Whether a shard is ready.
      security: []
      responses: {"200": {description: One is.}, "503": {description: None is.}}
  /metrics:
    get: {summary: Prometheus metrics., responses: {"200": {description: As text.}, default: *error}}

components:
  securitySchemes:
    bearer: {type: http, scheme: bearer}
    apiKey: {type: apiKey, in: header, name: x-api-key}
  schemas:
    Error:
      type: object
      required: [error]
      properties: {error: {type: object, required: [message, type], properties: {message: *text, type: *text}}}
    JsonSchema:
      type: object
      properties:
        type: {enum: [object, array, string, integer, number, boolean, "null"]}
        properties: {type: object, additionalProperties: *object}
        required: {type: array, items: *text}
        enum: {type: array}
    ChatMessage:
      type: object
      required: [role]
      properties:
        role: {enum: [system, developer, user, assistant, tool]}
        content:
          anyOf:
            - *text
            - type: array
              items:
                anyOf:
                  - {type: object, required: [type, text], properties: {type: {const: text}, text: *text}}
                  - {type: object, required: [type, image_url], properties: {type: {const: image_url}, image_url: {type: object, required: [url], properties: {url: *text}}}}
        name: *text
        reasoning: *text
        tool_call_id: *text
        tool_calls:
          type: array
          items: {type: object, required: [function], properties: {id: *text, function: {type: object, required: [name], properties: {name: *text, arguments: {type: [string, object]}}}}}
    ChatRequest:
      type: object
      required: [messages]
      properties: {<<: [*choices, *chat], max_completion_tokens: *count, logprobs: *switch, top_logprobs: *top}
    CompletionRequest:
      type: object
      required: [prompt]
      properties:
        <<: *choices
        prompt: {anyOf: [*text, *ids, {type: array, maxItems: 1024, items: {anyOf: [*text, *ids]}}]}
        logprobs: *top
        echo: *switch
        add_special_tokens: *switch
    ResponseRequest:
      type: object
      required: [input]
      properties:
        <<: *sampling
        instructions: *text
        input:
          anyOf:
            - *text
            - type: array
              items:
                anyOf:
                  - {type: object, required: [role, content], properties: {role: {enum: [user, assistant, system, developer]}, content: {$ref: "#/components/schemas/InputContent"}}}
                  - {type: object, required: [type, call_id, name], properties: {type: {const: function_call}, call_id: *text, name: *text, arguments: *text}}
                  - {type: object, required: [type, call_id, output], properties: {type: {const: function_call_output}, call_id: *text, output: {$ref: "#/components/schemas/InputContent"}}}
                  - {type: object, required: [type], properties: {type: {const: reasoning}, content: {type: array, items: {type: object, required: [text], properties: {text: *text}}}}}
        max_output_tokens: *count
        tools: {type: array, maxItems: 1024, items: {type: object, required: [name], properties: {<<: *function, type: {const: function}}}}
        tool_choice: {anyOf: [{enum: [auto, none, required]}, {type: object, required: [name], properties: {name: *toolName}}]}
        parallel_tool_calls: *switch
        reasoning: {type: object, properties: {effort: *text}}
        text: {type: object, properties: {format: {type: object, properties: {type: {enum: [text, json_object, json_schema]}, schema: *schema, strict: *switch}}}}
        chat_template_kwargs: *object
    InputContent:
      anyOf:
        - *text
        - type: array
          items:
            anyOf:
              - {type: object, required: [type, text], properties: {type: {enum: [input_text, output_text]}, text: *text}}
              - {type: object, required: [type, image_url], properties: {type: {const: input_image}, image_url: *text}}
    MessageRequest:
      type: object
      required: [messages, max_tokens]
      properties:
        <<: [*sampling, *conversation]
        max_tokens: *count
        stop_sequences: *stops
        output_config: {type: object, properties: {format: {type: object, required: [schema], properties: {type: {const: json_schema}, schema: *schema}}}}
    Blocks:
      anyOf:
        - *text
        - type: array
          items:
            anyOf:
              - {type: object, required: [type, text], properties: {type: {const: text}, text: *text}}
              - {type: object, required: [type, source], properties: {type: {const: image}, source: {type: object, properties: {type: {enum: [base64, url]}, data: *text, url: *text}}}}
              - {type: object, required: [type, thinking], properties: {type: {const: thinking}, thinking: *text}}
              - {type: object, required: [type, id, name], properties: {type: {const: tool_use}, id: *text, name: *text, input: *object}}
              - {type: object, required: [type, tool_use_id], properties: {type: {const: tool_result}, tool_use_id: *text, content: {type: [string, array]}}}
