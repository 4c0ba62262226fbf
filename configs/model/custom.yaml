# Any module whose forward(ids) gives logits, or an object with .logits. Add its keywords as +model.NAME=VALUE.
_target_: ??? # package.module.Name
