"""The wordings of the built-in questions, composed from parts. `Fact.wordings` has the syntax."""

_IMAGE = 'the (image|picture|frame|view|scene|photo)'
_NEAREST = '(the nearest|the closest|the nearest|the closest visible)'
_US = '(us|the camera|the ego vehicle|our vehicle)'
_LEAD = f'(||||||Looking at {_IMAGE}, |In this scene, |Tell me, |Right now, |Quick check: )'


def _sides(side: str) -> dict[str, tuple[str, str]]:
    return {
        side: (
            f'(on the {side}( side| half|) of|in the {side} (half|part) of) {_IMAGE}',
            f'((on|to) (the|the|our|your) {side}|on (the|our) {side}(-hand|) side'
            f'|somewhere on the {side})',
        ),
        f'{side} edge': (
            f'(at|on|near) the (far {side}|{side} edge|{side} border|extreme {side}) of {_IMAGE}',
            f'((at|on|to) the (far {side}|far {side} side|very {side}|extreme {side})'
            f'|(at|on) the {side} edge|far (off |)to the {side}|all the way to the {side})',
        ),
    }


# Each place in the image's terms, and in the driver's, which suit only a camera that faces ahead.
_PLACES = {
    'anywhere': (f'((anywhere |)in {_IMAGE}|in view|in sight|here)', '(around us|anywhere around)'),
    **_sides('left'),
    **_sides('right'),
    'center': (
        f'in the (center|centre|middle) of {_IMAGE}',
        '((straight|directly|dead|right) ahead(|| of us)|(directly |right |)in front of us'
        '|in the (center|middle))',
    ),
}
_EXISTS = (
    '(is there {0:a} @?|is there {0:a} @?|is there any {0} @?|are there (any |){0:s} @?'
    '|(do|can) you (see|spot|make out) ({0:a}|any {0:s}) @?|is {0:a} (visible |present |)@?'
    '|(does {0:a} appear|can {0:a} be seen) @?|are any {0:s} (visible |present |)@?'
    '|@, (is there|do you see|can you see) {0:a}?|(say|tell me) (if|whether) there is {0:a} @.'
    '|is it true that there is {0:a} @?|any {0:s} @?|has {0:a} been spotted @?)'
)


def _exists(where: str) -> str:
    return _LEAD + _EXISTS.replace('@', where)


PRESENCE = {
    (place, faces_ahead): _exists(f'({image}|{driver}|{driver})' if faces_ahead else image)
    for place, (image, driver) in _PLACES.items()
    for faces_ahead in (True, False)
}
_BARE = '(is there {0:a}|are there any {0:s}|(do|can) you see {0:a}|is {0:a} (visible|present))?'
PRESENCE |= {key: f'({own}|{_BARE})' for key, own in PRESENCE.items() if key[0] == 'anywhere'}
SIDE = (
    f'{_LEAD}(on which side of {_IMAGE} (is the {{0}}|do you see {{0:a}})'
    f'(|, {{choices}})?|is the {{0}} on the {{choices}}( side|) of {_IMAGE}?'
    f'|where in {_IMAGE} is the {{0}}(,|:) {{choices}}?)'
)
COUNT = (
    f'{_LEAD}(how many {{0:s}} (are there|are visible|can you see|do you count|appear|can be seen)'
    f'(|| in {_IMAGE})?|count the {{0:s}}(| in {_IMAGE}| that you see).'
    f'|what is the number of {{0:s}} (in view|in {_IMAGE})?)'
)
_EITHER = '({0:a} or {1:a}|{1:a} or {0:a}|the {0} or the {1}|the {1} or the {0})'
NEARER = (
    f'{_LEAD}((which|which one|what) is (nearer|closer)(||| to {_US})(,|,|:) {_EITHER}?'
    f'|is {_EITHER} (nearer|closer)(| to {_US})?|{_EITHER}: which is (nearer|closer)?'
    f'|(which|what) (is at the shorter distance|is less far away)(,|:) {_EITHER}?'
    '|of ({0:s} and {1:s}|{1:s} and {0:s}), which (comes|gets) (nearest|closest) to us?)'
)
IS_NEARER = (
    f'{_LEAD}(is {_NEAREST} {{0}} (nearer|closer)(| to {_US}) than ({_NEAREST}|every) {{1}}?'
    f'|is {_NEAREST} {{1}} (farther|further)(| away) than {_NEAREST} {{0}}?)'
)
_CLOSE_OR_FAR = (
    '((close|close|near|nearby|close by|close to us) or (far|far|far away|distant|far off)'
    '|(far|far away|distant) or (close|near|nearby))'
)
CLOSE_OR_FAR = (
    f'{_LEAD}(is {_NEAREST} {{0}} {_CLOSE_OR_FAR}?|how (far|near|close) is {_NEAREST} {{0}}(,|:) '
    f'{_CLOSE_OR_FAR}?|would you (say that {_NEAREST} {{0}} is|call {_NEAREST} {{0}}) '
    f'{_CLOSE_OR_FAR}?|{_NEAREST} {{0}}: (is it |){_CLOSE_OR_FAR}?)'
)
IS_CLOSE = (
    f'{_LEAD}(is {_NEAREST} {{0}} (close|near|nearby|close by|(close to|near) {_US})?'
    f'|are we (close to|near) {_NEAREST} {{0}}?)'
)
IS_FAR = f'{_LEAD}is {_NEAREST} {{0}} (far|far away|distant|a long way off|far from {_US})?'
METRES = (
    f'{_LEAD}((about |roughly |)how (far( away|)|many metres away) is {_NEAREST} {{0}}?'
    f'|what is the distance (to|of) {_NEAREST} {{0}}?|estimate the distance to {_NEAREST} {{0}}.)'
)
IS_ON = _exists('(on|on|on|out on) the {1}')
GROUND = (
    f'{_LEAD}((what|which surface|what ground) is {_NEAREST} {{0}} on?'
    f'|is {_NEAREST} {{0}} on the {{choices}}?|where is {_NEAREST} {{0}}(,|:) on the {{choices}}?)'
)
ATTRIBUTE = (
    f'{_LEAD}(is {_NEAREST} {{0}} {{choices}}?|{_NEAREST} {{0}}: is it {{choices}}?'
    f'|would you describe {_NEAREST} {{0}} as {{choices}}?'
    f'|which (describes|fits|is true of) {_NEAREST} {{0}}(,|:) {{choices}}?)'
)
PROPERTY = (
    f'{_LEAD}(what is the {{1}} of {_NEAREST} {{0}}?|(what|which) {{1}} does {_NEAREST} {{0}} have?'
    f'|(give|name|state) the {{1}} of {_NEAREST} {{0}}.)'
)
APPROACH = (
    f'{_LEAD}(is {_NEAREST} {{0}} (getting|coming) (closer|nearer)(| to {_US})?'
    f'|is the (gap|distance) to {_NEAREST} {{0}} (shrinking|closing|getting smaller)?'
    f'|are we (closing in on|getting closer to) {_NEAREST} {{0}}?)'
)
SHIFT = (
    f'{_LEAD}((which way|in which direction) does {_NEAREST} {{0}} (move|shift|drift) '
    f'across {_IMAGE}?|does {_NEAREST} {{0}} (move|shift|drift) {{choices}} across {_IMAGE}?)'
)
CAMERA = (
    f'{_LEAD}((which|what) (camera|view) (sees|shows|has|captures) ({{0:a}}|the {{0}})?'
    '|in which (camera|view) (is there|do you see|can you find) {0:a}?)'
)
IN_CAMERA = _exists('(in|in the view of|in the image from) {1}')
DESCRIPTION = (
    f'((briefly |)(describe|list|name) the (main|clearly visible) road users (in view|in {_IMAGE})'
    f'(|, and where they are).|which road users (stand out|are clearly visible) in {_IMAGE}?)'
)
