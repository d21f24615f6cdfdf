# Each paper's optimiser, schedule and sizes. The amount and the length of the text are ours: give it text of your own.
defaults: [quick, _self_]
recipes:
  fastkvzip: {contexts: 2000, length: 8192, tokens: 500, steps: 5000, batch_tokens: 1000, learning_rate: 0.2}
  kvzap_linear: {contexts: 2000, length: 1250, tokens: 500, ridge: 1}
  kvzap_mlp: {contexts: 2000, length: 1250, tokens: 500, epochs: 15, batch_tokens: 512, learning_rate: 0.005, width: 512}
  restorekv: {contexts: 2000, length: 8192, questions: 4, reply_tokens: 256, steps: 5000, learning_rate: 0.0002, warm_up: 50,
              restore_tokens: 8, rank: 8}
