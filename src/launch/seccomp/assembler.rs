//! A graph of 32-bit tests, and its layout as classic BPF. Equal nodes are shared, and a word is
//! loaded only where the accumulator does not hold it: the kernel's cost follows the length.

use std::collections::HashMap;

use seccompiler::sock_filter;

pub const LOAD: u16 = 0x20;
pub const AND: u16 = 0x54;
pub const JUMP: u16 = 0x05;
pub const RETURN: u16 = 0x06;

/// The kernel's `BPF_MAXINSNS`.
pub const MAX_INSTRUCTIONS: usize = 4096;

/// A conditional jump, by its opcode.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Test {
    Equal = 0x15,
    Greater = 0x25,
    AtLeast = 0x35,
    AnyBit = 0x45,
}

/// Some bits of one 32-bit word of `struct seccomp_data`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Word {
    pub offset: u32,
    pub mask: u32,
}

impl Word {
    pub const fn at(offset: u32) -> Self {
        let mask = u32::MAX;
        Self { offset, mask }
    }
}

/// Names a node. A node's successors were made before it, so their ids are lower.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct NodeId(usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    Return(u32),
    Branch {
        word: Word,
        test: Test,
        value: u32,
        next: [NodeId; 2],
    },
}

#[derive(Default)]
pub(crate) struct Graph {
    nodes: Vec<Node>,
    ids: HashMap<Node, NodeId>,
}

impl Graph {
    pub fn verdict(&mut self, action: u32) -> NodeId {
        self.share(Node::Return(action))
    }

    /// Goes on to `next[0]` if `word` passes `test` against `value`, else to `next[1]`.
    pub fn branch(&mut self, word: Word, test: Test, value: u32, next: [NodeId; 2]) -> NodeId {
        if next[0] == next[1] {
            return next[0];
        }
        self.share(Node::Branch {
            word,
            test,
            value,
            next,
        })
    }

    fn share(&mut self, node: Node) -> NodeId {
        *self.ids.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            NodeId(self.nodes.len() - 1)
        })
    }

    /// The program that starts at `root`.
    pub fn assemble(&self, root: NodeId) -> Result<Vec<sock_filter>, String> {
        let mut layout = Layout {
            reversed: Vec::new(),
            places: vec![[0; 2]; root.0 + 1],
        };
        for (id, used) in self.used_entries(root).into_iter().enumerate() {
            if used == [false; 2] {
                continue;
            }
            match self.nodes[id] {
                Node::Return(action) => {
                    layout.places[id] = [layout.push(RETURN, action, [0; 2]); 2]
                }
                Node::Branch {
                    word,
                    test,
                    value,
                    next,
                } => {
                    let targets = next.map(|next| (next, self.entry(word, next)));
                    layout.places[id][Entry::Test as usize] = layout.branch(test, value, targets);
                    if used[Entry::Load as usize] {
                        layout.places[id][Entry::Load as usize] = layout.load(word);
                    }
                }
            }
        }
        let mut program = layout.reversed;
        if program.len() > MAX_INSTRUCTIONS {
            return Err(format!(
                "it compiles to {} instructions and the kernel takes {MAX_INSTRUCTIONS}; \
                 merge conditions into ranges or masks",
                program.len()
            ));
        }
        program.reverse();
        Ok(program)
    }

    /// Where to enter `node` while the accumulator holds `held`.
    fn entry(&self, held: Word, node: NodeId) -> Entry {
        match self.nodes[node.0] {
            Node::Branch { word, .. } if word == held => Entry::Test,
            _ => Entry::Load,
        }
    }

    /// For each node and each of its entries, whether a path from `root` leads there.
    fn used_entries(&self, root: NodeId) -> Vec<[bool; 2]> {
        let mut used = vec![[false; 2]; root.0 + 1];
        used[root.0][Entry::Load as usize] = true;
        for id in (0..=root.0).rev() {
            if let Node::Branch { word, next, .. } = self.nodes[id]
                && used[id] != [false; 2]
            {
                for next in next {
                    used[next.0][self.entry(word, next) as usize] = true;
                }
            }
        }
        used
    }
}

/// A branch is entered at the load of its word, or past it.
#[derive(Clone, Copy)]
enum Entry {
    Load,
    Test,
}

/// BPF jumps only forward, so a program written from its end knows every distance.
struct Layout {
    reversed: Vec<sock_filter>,
    /// For each node and entry, the nearest index in `reversed` that leads there.
    places: Vec<[usize; 2]>,
}

impl Layout {
    fn push(&mut self, code: u16, k: u32, [jt, jf]: [u8; 2]) -> usize {
        self.reversed.push(sock_filter { code, jt, jf, k });
        self.reversed.len() - 1
    }

    fn load(&mut self, word: Word) -> usize {
        if word.mask != u32::MAX {
            self.push(AND, word.mask, [0; 2]);
        }
        self.push(LOAD, word.offset, [0; 2])
    }

    /// How many instructions the next one must skip to reach the target.
    fn distance(&self, (node, entry): (NodeId, Entry)) -> usize {
        self.reversed.len() - 1 - self.places[node.0][entry as usize]
    }

    fn branch(&mut self, test: Test, value: u32, targets: [(NodeId, Entry); 2]) -> usize {
        // A conditional jump skips at most 255 instructions; a farther target is reached through
        // an unconditional one, which may in turn push the other target out of range.
        loop {
            let (node, entry) = match targets.map(|target| u8::try_from(self.distance(target))) {
                [Ok(yes), Ok(no)] => return self.push(test as u16, value, [yes, no]),
                [Err(_), _] => targets[0],
                [_, Err(_)] => targets[1],
            };
            let distance = self.distance((node, entry)) as u32;
            self.places[node.0][entry as usize] = self.push(JUMP, distance, [0; 2]);
        }
    }
}
