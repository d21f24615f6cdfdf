name: none
quantiser: null
