# Minutes on two cores, for the default model.
to: null  # the checkpoint's folder
held_out: 0.05  # the share of the contexts that only measures the loss

# null: as in the press's recipe
contexts: null  # the most that are read
length: null  # tokens that a context is cut to
tokens: null  # drawn from each context
questions: null  # on each context
reply_tokens: null
steps: null
epochs: null
batch_tokens: null
learning_rate: null
warm_up: null  # steps
ridge: null
width: null  # of KVzap's hidden layer
restore_tokens: null
rank: null  # of the LoRA adapter; its alpha is twice that

recipes:
  fastkvzip: {contexts: 80, length: 1250, tokens: 500, steps: 1500, batch_tokens: 1000, learning_rate: 0.2}
  kvzap_linear: {contexts: 80, length: 1250, tokens: 500, ridge: 1}
  kvzap_mlp: {contexts: 80, length: 1250, tokens: 500, epochs: 15, batch_tokens: 512, learning_rate: 0.005, width: 512}
  restorekv: {contexts: 40, length: 1250, questions: 8, reply_tokens: 32, steps: 480, learning_rate: 0.001, warm_up: 50,
              restore_tokens: 8, rank: 8}
