// SPDX-License-Identifier: GPL-2.0

#include <linux/module.h>

#include "parameters.h"

static bool upfront_pools;
module_param(upfront_pools, bool, 0644);
MODULE_PARM_DESC(upfront_pools, "A bound consumer's new QPs keep an MR for each context");

static unsigned int mr_idle_ms = 20000;
/* sysfs can set a parameter before the module's init and after its exit, when this is NULL. */
static void (*mr_idle_ms_changed)(void);

static int set_mr_idle_ms(const char *value, const struct kernel_param *parameter)
{
	int ret = param_set_uint(value, parameter);

	if (!ret && mr_idle_ms_changed)
		mr_idle_ms_changed();
	return ret;
}

module_param_call(mr_idle_ms, set_mr_idle_ms, param_get_uint, &mr_idle_ms, 0644);
__MODULE_PARM_TYPE(mr_idle_ms, "uint");
MODULE_PARM_DESC(mr_idle_ms, "A pool frees an MR that was idle for between this long and twice that");

bool rs_shim_upfront_pools(void)
{
	return READ_ONCE(upfront_pools);
}

u32 rs_shim_mr_idle_ms(void)
{
	return READ_ONCE(mr_idle_ms);
}

void rs_shim_watch_mr_idle_ms(void (*changed)(void))
{
	kernel_param_lock(THIS_MODULE);
	mr_idle_ms_changed = changed;
	kernel_param_unlock(THIS_MODULE);
}
