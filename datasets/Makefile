# make -C datasets acrobot-medium    builds datasets/built/acrobot-medium.zarr. README.md has the cards.

OFFRL ?= offrl
PYTHON ?= python
ROWS := 100000
TASKS := cartpole acrobot lunarlander pendulum
KINDS := random medium medium-replay expert

# Environment, learner, steps to train an expert; then for a medium policy: the return at which it is stopped, the
# steps between its evaluations, and its updates a step. It learns slowly, so that it does not run far past its mark.
cartpole := CartPole-v1 dqn 50000 150 500 0.1
acrobot := Acrobot-v1 dqn 100000 -200 1000 0.1
lunarlander := LunarLander-v3 dqn 300000 50 2500 0.5
pendulum := Pendulum-v1 td3 20000 -700 200 0.1

env = $(word 1,$($*))
train = $(OFFRL) train $(word 2,$($*)) --env $(env) --steps $(word 3,$($*)) --overwrite
explore = $(if $(filter td3,$(word 2,$($*))),--noise,--epsilon)

NAMES := $(foreach task,$(TASKS),$(KINDS:%=$(task)-%))
LOCOMOTION := $(foreach body,hopper halfcheetah,$(body)-medium $(body)-replay $(body)-medium-expert)
.PHONY: all $(NAMES) $(LOCOMOTION) cube-single-play
.SECONDARY:
all: $(NAMES)

# A store is written as it grows, so a stamp says when it is complete.
$(NAMES) $(LOCOMOTION) cube-single-play: %: built/%.done

$(LOCOMOTION:%=built/%.done): built/%.done:
	$(PYTHON) locomotion.py $* "$(or $(POLICIES),$(error Say where the policies are, as POLICIES=FOLDER))" built/$*.zarr
	touch $@

built/cube-single-play.done:
	$(PYTHON) cube.py built/cube-single-play.zarr
	touch $@

built/%-random.done:
	$(OFFRL) collect $(env) built/$*-random.zarr --steps $(ROWS) --overwrite
	touch $@

built/%-medium-replay.done:
	$(train) --out built/runs/$*-medium --save-data built/$*-medium-replay.zarr \
		--set eval_episodes=20 --set stop_return=$(word 4,$($*)) --set eval_every=$(word 5,$($*)) --set updates_per_step=$(word 6,$($*))
	touch $@

built/%-medium.done: built/%-medium-replay.done
	$(OFFRL) collect $(env) built/$*-medium.zarr --steps $(ROWS) --policy built/runs/$*-medium $(explore) 0.1 --overwrite
	touch $@

built/%-expert.done:
	$(train) --out built/runs/$*-expert
	$(OFFRL) collect $(env) built/$*-expert.zarr --steps $(ROWS) --policy built/runs/$*-expert --overwrite
	touch $@
