import keras
import tensorflow as tf

from official import _internals as internals
from official.utils.training.inspection.layer_calls import tapped
from tests import toy


def test_each_replica_sees_its_own_calls_and_the_layer_is_left_as_it_was():
    layer, strategy = keras.layers.Rescaling(2.0), toy.mirrored(2)
    internals.give_own_collective_keys(strategy)

    def on_replica():
        replica = tf.distribute.get_replica_context()
        own = tf.cast([replica.replica_id_in_sync_group + 1], tf.float32)
        with tapped([layer]) as calls:
            layer(replica.all_reduce("SUM", layer(own)))  # here the other replica takes its turn
        return tf.concat([each for call in calls for each in (call.inputs, call.outputs)], 0)

    found = strategy.experimental_local_results(tf.function(lambda: strategy.run(on_replica))())
    assert [each.numpy().tolist() for each in found] == [[1, 2, 6, 12], [2, 4, 6, 12]]
    assert "call" not in vars(layer)
