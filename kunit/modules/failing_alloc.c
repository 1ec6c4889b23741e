// SPDX-License-Identifier: GPL-2.0
/*
 * Fails one of the library's allocations, and nobody else's, on a kernel without fault injection.
 * It is for x86-64, and does its work while it is loaded.
 */
#include <linux/kprobes.h>
#include <linux/module.h>

static char *what = "";
module_param(what, charp, 0444);
MODULE_PARM_DESC(what, "mr or memory");

static int nth = 1;
module_param(nth, int, 0444);
MODULE_PARM_DESC(nth, "Which allocation fails, counted from 1");

static bool struck;
module_param(struck, bool, 0444);
MODULE_PARM_DESC(struck, "Whether it has failed");

static atomic_t seen;

static void *no_memory(void)
{
	return NULL;
}

static void *no_mr(void)
{
	return ERR_PTR(-ENOMEM);
}

/* The probed function has not begun, so its caller gets the result of this one. */
static int run_instead(struct pt_regs *regs, void *(*function)(void))
{
	instruction_pointer_set(regs, (unsigned long)function);
	return 1;
}

static int fail_if_due(struct pt_regs *regs, void *(*failure)(void))
{
	if (atomic_inc_return(&seen) != nth)
		return 0;
	WRITE_ONCE(struck, true);
	return run_instead(regs, failure);
}

static int on_alloc_mr(struct kprobe *probe, struct pt_regs *regs)
{
	char caller[KSYM_SYMBOL_LEN];

	sprint_symbol(caller, *(unsigned long *)regs->sp);
	return strstr(caller, "[rdma_rw_rs]") ? fail_if_due(regs, no_mr) : 0;
}

static int on_kvmalloc(struct kprobe *probe, struct pt_regs *regs)
{
	return fail_if_due(regs, no_memory);
}

/* A block from the library's cache would be no allocation. */
static int on_cache(struct kprobe *probe, struct pt_regs *regs)
{
	return run_instead(regs, no_memory);
}

/* A probe without this may be turned into a jump, which ignores a changed instruction pointer. */
static void keep_unoptimized(struct kprobe *probe, struct pt_regs *regs, unsigned long flags)
{
}

#define PROBE(symbol, handler) \
	(&(struct kprobe){ .symbol_name = symbol, .pre_handler = handler, \
			   .post_handler = keep_unoptimized })

static struct kprobe *for_mrs[] = { PROBE("ib_alloc_mr", on_alloc_mr) };
static struct kprobe *for_memory[] = {
	PROBE("rdma_rw_rs:rs_shim_stack_pop", on_cache),
	PROBE("rdma_rw_rs:rs_shim_kvmalloc", on_kvmalloc),
};

static struct kprobe **probes;
static int count;

static int __init failing_alloc_init(void)
{
	if (!strcmp(what, "mr")) {
		probes = for_mrs;
		count = ARRAY_SIZE(for_mrs);
	} else if (!strcmp(what, "memory")) {
		probes = for_memory;
		count = ARRAY_SIZE(for_memory);
	}
	return probes ? register_kprobes(probes, count) : -EINVAL;
}

static void __exit failing_alloc_exit(void)
{
	unregister_kprobes(probes, count);
	/* A task may have been preempted in one of the two functions that stand in. */
	synchronize_rcu_tasks();
}

module_init(failing_alloc_init);
module_exit(failing_alloc_exit);
MODULE_DESCRIPTION("Fails an allocation of rdma_rw_rs, for tests");
MODULE_LICENSE("GPL v2");
